#include "emulator/device/allocations.h"

#include <algorithm>
#include <functional>

namespace attncheck::emulator {

void Allocations::add(const Buffer& buffer) {
  buffers_.insert(std::ranges::upper_bound(buffers_, buffer.data, std::less(), &Buffer::data), buffer);
}

void Allocations::remove(const void* data) {
  std::erase_if(buffers_, [&](const Buffer& buffer) { return buffer.data == data; });
}

const Buffer& Allocations::find(const void* address, int bytes) const {
  // The last buffer that starts at or below the address holds it, unless buffers overlap.
  auto above =
      std::ranges::upper_bound(buffers_, static_cast<const std::byte*>(address), std::less(), &Buffer::data);
  while (above != buffers_.begin()) {
    const Buffer& buffer = *--above;
    const int64_t offset = offset_in(buffer.data, address);
    if (offset >= 0 && offset <= buffer.bytes - bytes) return buffer;
  }

  static constexpr Buffer kAbsent{nullptr, 0, nullptr};
  if (buffers_.empty()) return kAbsent;
  return *std::ranges::min_element(buffers_, {}, [&](const Buffer& buffer) {
    const int64_t offset = offset_in(buffer.data, address);
    return offset < 0 ? 0 - static_cast<uint64_t>(offset)
                      : static_cast<uint64_t>(std::max<int64_t>(offset - buffer.bytes, 0));
  });
}

}  // namespace attncheck::emulator
