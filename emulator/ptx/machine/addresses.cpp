#include "emulator/ptx/machine/addresses.h"

#include <fmt/core.h>

#include <algorithm>
#include <string>

#include "emulator/ptx/machine/thread_block.h"
#include "emulator/ptx/text/contents.h"
#include "emulator/ptx/trace/block_trace.h"

namespace attncheck::emulator::ptx {
namespace {

struct Attempt {
  Warp& warp;
  Location location;
  Access access;
  int bytes;
  int alignment;
};

std::byte* pointer_at(uint64_t address) { return std::bit_cast<std::byte*>(address); }

[[noreturn, gnu::cold]] void fail_access(const Attempt& attempt, int lane, const char* name, int64_t offset,
                                         int64_t size, bool is_tensor) {
  const std::string what =
      fmt::format("{} {} bytes at byte {} of {}", verb_of(attempt.access), attempt.bytes, offset, name);
  const bool is_inside = offset >= 0 && offset <= size - attempt.bytes;
  attempt.warp.block().fail(
      is_inside ? FaultKind::misaligned : FaultKind::invalid_access, attempt.warp.thread(lane),
      attempt.location,
      is_inside ? "misaligned access: " + what : fmt::format("out of bounds: {}, which has {}", what, size),
      is_tensor ? name : nullptr);
}

[[noreturn, gnu::cold]] void fail_global(const Attempt& attempt, int lane, uint64_t address,
                                         const Buffer& nearest) {
  constexpr uint64_t kNullPage = 1 << 20;
  // A wrong index seldom goes further past a tensor than the tensor is long, or than a few rows of a small
  // one.
  constexpr int64_t kNearBytes = 32 << 10;
  const int64_t near = std::max(nearest.bytes, kNearBytes);
  const int64_t offset = offset_in(nearest.data, pointer_at(address));
  if (nearest.name != nullptr && address >= kNullPage && offset >= -near && offset <= nearest.bytes + near)
    fail_access(attempt, lane, nearest.name, offset, nearest.bytes, true);
  attempt.warp.block().fail(
      FaultKind::invalid_access, attempt.warp.thread(lane), attempt.location,
      fmt::format("out of bounds: {} {} bytes at address {:#x}, which is in no tensor and near none. The "
                  "index may be wild, or the pointer may be null, the host's, or to memory that was freed",
                  verb_of(attempt.access), attempt.bytes, address));
}

bool fits(const Attempt& attempt, const Buffer& buffer, uint64_t address) {
  return address - std::bit_cast<uintptr_t>(buffer.data) <=
             static_cast<uint64_t>(buffer.bytes - attempt.bytes) &&
         buffer.bytes >= attempt.bytes && (address & (attempt.alignment - 1)) == 0;
}

// The lanes of an instruction are mostly in one tensor, so one search serves them all.
void check_global(const Attempt& attempt, const PerLane<uint64_t>& addresses, Mask lanes) {
  while (lanes != 0) {
    const int first = first_of(lanes);
    const Buffer& buffer = attempt.warp.block().grid().buffer_of(pointer_at(addresses[first]), attempt.bytes);
    if (!fits(attempt, buffer, addresses[first])) fail_global(attempt, first, addresses[first], buffer);
    const auto start = std::bit_cast<uintptr_t>(buffer.data);
    const uint64_t last = buffer.bytes - attempt.bytes;
    const uint64_t low_bits = attempt.alignment - 1;
    lanes &= lanes_where([&](int lane) {
      return static_cast<int>(addresses[lane] - start > last) |
             static_cast<int>((addresses[lane] & low_bits) != 0);
    });
  }
}

// Where there are gaps, an offset into all of shared memory would mean nothing, so this names the nearest
// array.
[[noreturn, gnu::cold]] void fail_shared(const Attempt& attempt, int lane, int64_t offset) {
  const SharedLayout& layout = *attempt.warp.block().grid().program().shared;
  const int size = attempt.warp.block().shared().size();
  if (layout.gaps.empty()) fail_access(attempt, lane, "shared memory", offset, size, false);
  size_t nearest = 0;
  for (const auto& [first, end] : layout.gaps) nearest += offset >= (first + end) / 2 ? 1 : 0;
  if (nearest == layout.arrays.size())
    fail_access(attempt, lane, "dynamic shared memory", offset - layout.dynamic_offset,
                size - layout.dynamic_offset, false);
  const SharedLayout::Array& array = layout.arrays[nearest];
  const std::string name = demangled(std::string(array.name));
  fail_access(attempt, lane, ("the shared variable " + name.substr(name.rfind(':') + 1)).c_str(),
              offset - array.offset, array.bytes, false);
}

// A card looks only at the low 32 bits of a shared address.
void locate_shared(const Attempt& attempt, const PerLane<uint64_t>& addresses, Mask lanes,
                   PerLane<std::byte*>& pointers) {
  SharedMemory& shared = attempt.warp.block().shared();
  const int last = shared.size() - attempt.bytes;
  const int low_bits = attempt.alignment - 1;
  Mask wrong = lanes & lanes_where([&](int lane) {
                 const auto offset = static_cast<int32_t>(addresses[lane]);
                 return static_cast<int>(offset < 0) | static_cast<int>(offset > last) |
                        static_cast<int>((offset & low_bits) != 0);
               });
  for (const SharedLayout::Gap& gap : attempt.warp.block().grid().program().shared->gaps) {
    const auto from = static_cast<uint32_t>(gap.first - attempt.bytes + 1);
    const uint32_t width = gap.end - from;
    wrong |=
        lanes & lanes_where([&](int lane) { return static_cast<uint32_t>(addresses[lane]) - from < width; });
  }
  if (wrong != 0) fail_shared(attempt, first_of(wrong), static_cast<int32_t>(addresses[first_of(wrong)]));
  const auto start = std::bit_cast<uintptr_t>(shared.data());
  const auto place = [&](int lane) {
    pointers[lane] = pointer_at(start + static_cast<uint32_t>(addresses[lane]));
  };
  if (lanes != kAllLanes) return for_lanes(lanes, place);
  for (int lane = 0; lane < kLanes; ++lane) place(lane);
}

std::byte* locate_private(const Attempt& attempt, int lane, uint64_t address) {
  ThreadBlock& block = attempt.warp.block();
  const int64_t in_window = static_cast<int32_t>(address);
  const bool is_local = in_window >= static_cast<int64_t>(kLocalStart / 2);
  const int64_t offset = in_window - (is_local ? static_cast<int64_t>(kLocalStart) : 0);
  const int64_t size =
      is_local ? block.grid().program().local_bytes : std::ssize(block.grid().options().parameters);
  if (offset < 0 || offset > size - attempt.bytes || (offset & (attempt.alignment - 1)) != 0)
    fail_access(attempt, lane, is_local ? "local memory" : "the parameters", offset, size, false);
  if (!is_local && attempt.access != Access::read)
    block.fail(FaultKind::invalid_access, attempt.warp.thread(lane), attempt.location,
               "writes to the kernel's parameters");
  return (is_local ? block.local_memory(attempt.warp.thread(lane)) : block.grid().parameters()) + offset;
}

Mask lanes_in_window(const PerLane<uint64_t>& addresses, uint64_t window) {
  // A small negative offset still counts as in the window, so that the message names it.
  return lanes_where([&](int lane) { return (addresses[lane] + (1U << 31U)) >> 32U == window >> 32U; });
}

Located locate_all(const Attempt& attempt, const PerLane<uint64_t>& addresses, Space space, Mask lanes) {
  Located located;
  located.pointers = std::bit_cast<PerLane<std::byte*>>(addresses);
  if (space == Space::generic) {
    located.shared = lanes & lanes_in_window(addresses, kSharedWindow);
    located.global = lanes & ~located.shared & ~lanes_in_window(addresses, kPrivateWindow);
  }
  if (space == Space::shared) located.shared = lanes;
  if (space == Space::global) located.global = lanes;
  check_global(attempt, addresses, located.global);
  if (located.shared != 0) locate_shared(attempt, addresses, located.shared, located.pointers);
  for_lanes(lanes & ~located.shared & ~located.global,
            [&](int lane) { located.pointers[lane] = locate_private(attempt, lane, addresses[lane]); });
  return located;
}

[[gnu::cold]] void count_accesses(const Attempt& attempt, const Located& located, Recorder& recorder) {
  const Warp& warp = attempt.warp;
  const Site site{attempt.location};
  for_lanes(located.global, [&](int lane) {
    recorder.count_global(warp.thread(lane), located.pointers[lane], attempt.bytes, attempt.access, site);
  });
  for_lanes(located.shared, [&](int lane) {
    recorder.count_shared(warp.thread(lane), located.pointers[lane] - warp.block().shared().data(),
                          attempt.bytes, attempt.access, site);
  });
  recorder.count_warp_requests();
}

}  // namespace

PerLane<uint64_t> addresses_of(const Warp& warp, Ref base, int64_t offset) {
  PerLane<uint64_t> addresses;
  const auto add = [&](const auto* bases) {
    for (int lane = 0; lane < kLanes; ++lane) addresses[lane] = bases[lane] + static_cast<uint64_t>(offset);
  };
  if (base.is_wide()) {
    add(warp.lanes<uint64_t>(base));
  } else {
    add(warp.lanes(base));
  }
  if (warp.trace() != nullptr) warp.trace()->note_addresses(base, addresses);
  return addresses;
}

Located locate(Warp& warp, Location location, Ref base, const Reach& reach, Access access, Mask lanes) {
  const Attempt attempt{warp, location, access, reach.bytes, reach.bytes};
  const Located located = locate_all(attempt, addresses_of(warp, base, reach.offset), reach.space, lanes);
  if (Recorder* const recorder = warp.block().recorder()) count_accesses(attempt, located, *recorder);
  if (warp.trace() != nullptr) warp.trace()->note_access(located, reach.bytes, access);
  return located;
}

Located locate_part(Warp& warp, Location location, Ref base, const Reach& reach, int first, int end) {
  const Attempt whole{warp, location, Access::read, reach.bytes, reach.bytes};
  const PerLane<uint64_t> starts = addresses_of(warp, base, reach.offset);
  const Mask misaligned =
      warp.active() & lanes_where([&](int lane) { return (starts[lane] & (reach.bytes - 1U)) != 0; });
  if (misaligned != 0) locate_all(whole, starts, reach.space, misaligned);
  Located located =
      locate_all({warp, location, Access::read, end - first, 1},
                 addresses_of(warp, base, static_cast<int64_t>(static_cast<uint64_t>(reach.offset) + first)),
                 reach.space, warp.active());
  for (std::byte*& pointer : located.pointers)
    pointer = pointer_at(std::bit_cast<uintptr_t>(pointer) - first);
  if (Recorder* const recorder = warp.block().recorder()) count_accesses(whole, located, *recorder);
  if (warp.trace() != nullptr) warp.trace()->note_access(located, reach.bytes, Access::read);
  return located;
}

void check_global_reads(Warp& warp, Location location, const PerLane<uint64_t>& addresses, int bytes,
                        int alignment, Mask lanes) {
  check_global({warp, location, Access::read, bytes, alignment}, addresses, lanes);
}

const std::byte* locate_generic(Warp& warp, Location location, int lane, uint64_t address, int bytes) {
  PerLane<uint64_t> addresses{};
  addresses[lane] = address;
  return locate_all({warp, location, Access::read, bytes, bytes}, addresses, Space::generic, bit_of(lane))
      .pointers[lane];
}

}  // namespace attncheck::emulator::ptx
