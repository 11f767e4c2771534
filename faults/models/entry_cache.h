// MLA's entries in a cache of bytes, in the formats of DeepSeek V4 and V4.1.
#pragma once

#include "faults/models/codes.h"

namespace attncheck::faults {

class EntryCache {
 public:
  static constexpr int64_t kNumbers = 512;

  EntryCache(const Call& call, Tensor bytes, const std::string& format)
      : call_(call),
        bytes_(std::move(bytes)),
        is_split_(format == "v4"),
        format_(format == "v41_fp4"
                    ? BlockFormat{ScaleRule::v41_fp4, DType::u8, DType::e4m3fn, 16}
                    : BlockFormat{ScaleRule::v4, DType::e4m3fn, DType::u8, is_split_ ? 64 : 32}),
        coded_(is_split_ ? 448 : kNumbers) {}

  void load(Slot slot, std::span<float> entry) const {
    format_.decode({gather_bytes(format_.code_bytes(coded_), [&](int64_t i) { return data(slot, i); }),
                    gather_bytes(format_.scale_bytes(coded_), [&](int64_t i) { return scale(slot, i); })},
                   entry);
    for (int64_t i = coded_; i < kNumbers; ++i) {
      const auto byte = [&](int64_t n) { return std::to_integer<uint32_t>(*data(slot, 2 * i - coded_ + n)); };
      entry[i] = std::bit_cast<float>(byte(0) << 16U | byte(1) << 24U);
    }
  }

  // It leaves a split entry's spare byte as it was.
  void store(int64_t slot_number, std::span<const float> entry) const {
    const Slot slot{slot_number / page_size(), slot_number % page_size()};
    CodedRow row = format_.quantize(call_, entry.first(coded_));
    for (int64_t i = coded_; i < kNumbers; ++i) {
      const uint32_t bits = encode(kBF16, entry[i]);
      row.codes.insert(row.codes.end(), {static_cast<std::byte>(bits), static_cast<std::byte>(bits >> 8U)});
    }
    scatter_bytes(row.codes, [&](int64_t i) { return data(slot, i); });
    scatter_bytes(row.scales, [&](int64_t i) { return scale(slot, i); });
  }

 private:
  static constexpr int64_t kSplitData = 576;

  int64_t page_size() const { return bytes_.shape[1]; }

  // A page's bytes are counted row by row.
  std::byte* in_page(int64_t page, int64_t i) const {
    return bytes_.at(page, i / bytes_.shape[2], i % bytes_.shape[2]);
  }

  std::byte* data(Slot slot, int64_t i) const {
    return is_split_ ? in_page(slot.page, kSplitData * slot.offset + i)
                     : bytes_.at(slot.page, slot.offset, i);
  }

  std::byte* scale(Slot slot, int64_t i) const {
    if (!is_split_) return data(slot, format_.code_bytes(kNumbers) + i);
    const int64_t apart = call_.has(Fault::scales_seven_apart) ? 7 : 8;
    return in_page(slot.page, kSplitData * page_size() + apart * slot.offset + i);
  }

  const Call& call_;
  Tensor bytes_;  // [pages,P,bytes of an entry]
  bool is_split_;
  BlockFormat format_;
  int64_t coded_;  // the numbers after these are in bf16
};

}  // namespace attncheck::faults
