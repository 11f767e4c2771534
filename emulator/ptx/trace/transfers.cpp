// How tags move between registers and memory. Each function runs once its instruction has.
#include <algorithm>
#include <bit>
#include <cstring>

#include "emulator/ptx/machine/thread_block.h"
#include "emulator/ptx/trace/block_trace.h"

namespace attncheck::emulator::ptx::tracing {
namespace {

uint64_t address_of(const std::byte* pointer) { return std::bit_cast<uintptr_t>(pointer); }

// Integers of 32 bits count as signed.
int64_t integer_in(uint64_t word, int bytes) {
  return bytes == 4 ? static_cast<int32_t>(word) : static_cast<int64_t>(word);
}

}  // namespace

void WarpTrace::note_addresses(Ref base, const PerLane<uint64_t>& addresses) {
  addresses_ = {base, addresses};
}

void WarpTrace::note_access(const Located& located, int bytes, Access access) {
  accessed_ = {located, bytes, access};
}

// In BlockTags. Nothing for global memory and the parameters.
std::optional<size_t> WarpTrace::place_in_block(int lane) const {
  ThreadBlock& block = warp_.block();
  const Located& located = accessed_->located;
  if ((located.global & bit_of(lane)) != 0) return std::nullopt;
  if ((located.shared & bit_of(lane)) != 0) return offset_in(block.shared().data(), located.pointers[lane]);
  const size_t first = aligned_up(block.shared().size(), kCellBytes);
  const auto offset = static_cast<size_t>(offset_in(block.local_memory(0), located.pointers[lane]));
  return offset < memory_.bytes.size() - first ? std::optional(first + offset) : std::nullopt;
}

// For a byte of a lane's access that may be the top of a NaN or an infinity.
NumberTag WarpTrace::read_byte(int lane, int offset) {
  const Located& located = accessed_->located;
  if ((located.global & bit_of(lane)) != 0)
    return call_.load_byte(*meaning_, address_of(located.pointers[lane]) + offset);
  const std::optional<size_t> place = place_in_block(lane);
  const NumberTag tag = place ? memory_.bytes[*place + offset] : NumberTag{};
  if (tag.story != NumberTag::kUnwritten) return tag;
  const bool is_shared = (located.shared & bit_of(lane)) != 0;
  return call_.stories().read(*meaning_, is_shared ? Origin::unwritten_shared : Origin::unwritten_local, 0);
}

void WarpTrace::follow_load() {
  const int count = instruction_->output_count;
  const int bytes = accessed_->bytes / count;
  forget(*instruction_, warp_.active());
  for_lanes(warp_.active(), [&](int lane) {
    const std::optional<size_t> place = place_in_block(lane);
    for (int i = 0; i < count; ++i) {
      if ((instruction_->unread_outputs & 1U << i) != 0) continue;
      const uint64_t word = result(lane, i);
      for (int byte = 0; byte < bytes; ++byte) {
        if (!may_be_non_finite(word >> (8 * byte))) continue;
        ByteTags tags = numbers_.get(output(i), lane);
        tags[byte] = read_byte(lane, i * bytes + byte);
        numbers_.set(output(i), lane, tags);
      }
      if ((accessed_->located.global & bit_of(lane)) != 0) {
        const uint64_t address = address_of(accessed_->located.pointers[lane]) + i * bytes;
        offsets_.set(output(i), lane, call_.load_integer(*meaning_, address, integer_in(word, bytes)));
      } else if (place && bytes >= 4 && memory_.bytes[*place + i * bytes].story != NumberTag::kUnwritten) {
        set_offset(output(i), lane, memory_.words[(*place + i * bytes) / 4]);
      }
    }
  });
}

// Lane 8i + r has the address of row r of matrix i. A lane gets two neighbours of a row, or of a column.
void WarpTrace::follow_matrix_load() {
  forget(*instruction_, kAllLanes);
  for (int i = 0; i < instruction_->output_count; ++i) {
    for (int byte = 0; byte < 4; ++byte) {
      const uint32_t* const words = warp_.lanes(output(i));
      for_lanes(lanes_where([&](int lane) { return may_be_non_finite(words[lane] >> (8 * byte)); }),
                [&](int lane) {
                  int row = lane / 4;
                  int column = lane % 4 * 2 + byte / 2;
                  if (meaning_->is_transposed) std::swap(row, column);
                  ByteTags tags = numbers_.get(output(i), lane);
                  tags[byte] = read_byte(8 * i + row, 2 * column + byte % 2);
                  numbers_.set(output(i), lane, tags);
                });
    }
  }
}

// An atomic adds its operand's tags to those that are there.
void WarpTrace::follow_store(int first_value, int count) {
  const int bytes = accessed_->bytes / count;
  const bool is_atomic = accessed_->access == Access::atomic;
  const auto& is_scratch = warp_.block().grid().options().is_scratch;
  for_lanes(warp_.active(), [&](int lane) {
    const std::byte* const pointer = accessed_->located.pointers[lane];
    const std::optional<size_t> place = place_in_block(lane);
    const bool to_scratch = !place && is_scratch && is_scratch(pointer);
    for (int i = 0; i < count; ++i) {
      const ByteTags tags = numbers_.get(input(first_value + i), lane);
      for (int byte = 0; byte < bytes; ++byte) {
        const int offset = i * bytes + byte;
        const auto value = static_cast<uint8_t>(pointer[offset]);
        if (is_atomic && tags[byte].story == 0 && may_be_non_finite(value)) continue;
        if (place) {
          memory_.bytes[*place + offset] = tags[byte];
        } else {
          call_.store_byte(address_of(pointer) + offset, value, tags[byte], to_scratch);
        }
      }
      const OffsetTag tag = is_atomic || bytes < 4 ? OffsetTag{} : offsets_.get(input(first_value + i), lane);
      if (place) {
        memory_.words[(*place + i * bytes) / 4] = tag;
        if (bytes == 8) memory_.words[(*place + i * bytes) / 4 + 1] = {};
      } else {
        call_.store_integer(address_of(pointer) + i * bytes, tag.wrap);
      }
    }
  });
}

// The tags arrive at once, though the bytes arrive at the wait. To read them in between is a race.
void WarpTrace::follow_copy() {
  for_lanes(warp_.active(), [&](int lane) {
    const size_t place = *place_in_block(lane);
    const uint64_t source = addresses_->values[lane];
    std::array<uint8_t, kCellBytes> values{};
    const size_t size = inputs_[2][lane];
    if (size != 0) {
      check_address(lane, false);
      std::memcpy(values.data(), std::bit_cast<const std::byte*>(source), size);
    }
    for (int byte = 0; byte < accessed_->bytes; ++byte)
      memory_.bytes[place + byte] =
          may_be_non_finite(values[byte]) ? call_.load_byte(*meaning_, source + byte) : NumberTag{};
    const auto words = std::bit_cast<std::array<int32_t, kCellBytes / 4>>(values);
    for (size_t i = 0; std::cmp_less(4 * i, accessed_->bytes); ++i)
      memory_.words[place / 4 + i] =
          4 * i < size ? call_.load_integer(*meaning_, source + 4 * i, words[i]) : OffsetTag{};
  });
}

void WarpTrace::follow_access() {
  if (meaning_->family == Family::copy) {
    if (input_count() == 3) follow_copy();  // and not the arrival at an mbarrier
    return;
  }
  for_lanes(accessed_->located.global & offsets_.tagged(addresses_->base),
            [&](int lane) { check_address(lane, false); });
  if (accessed_->access == Access::write) return follow_store(0, input_count() - 1);
  if (accessed_->access == Access::atomic) {
    follow_store(1, 1);
    return forget(*instruction_, warp_.active());
  }
  return instruction_->flow == Flow::full_warp ? follow_matrix_load() : follow_load();
}

}  // namespace attncheck::emulator::ptx::tracing
