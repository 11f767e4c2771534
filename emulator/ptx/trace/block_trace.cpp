#include "emulator/ptx/trace/block_trace.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "emulator/ptx/machine/thread_block.h"

namespace attncheck::emulator::ptx::tracing {

BlockTrace::BlockTrace(CallTrace& call, ThreadBlock& block, std::deque<Warp>& warps) {
  const int64_t local_bytes = block.local_memory(block.grid().launch().threads) - block.local_memory(0);
  memory_.bytes.resize(aligned_up(block.shared().size(), kCellBytes) + local_bytes);
  memory_.words.resize(memory_.bytes.size() / 4);
  for (Warp& warp : warps) warps_.emplace_back(call, memory_, warp);
}

void BlockTrace::start() {
  std::ranges::fill(memory_.bytes, NumberTag{.story = NumberTag::kUnwritten});
  for (WarpTrace& warp : warps_) warp.start();
}

WarpTrace::WarpTrace(CallTrace& call, BlockTags& memory, Warp& warp)
    : call_(call),
      memory_(memory),
      warp_(warp),
      numbers_(warp.block().grid().program()),
      offsets_(warp.block().grid().program()) {}

void WarpTrace::start() {
  numbers_.clear();
  offsets_.clear();
  warp_.set_trace(this);
}

uint64_t WarpTrace::result(int lane, int index) const {
  return output(index).is_wide() ? warp_.lanes<uint64_t>(output(index))[lane]
                                 : warp_.lanes(output(index))[lane];
}

void WarpTrace::before(const Instruction& instruction) {
  static const Meaning joint{.family = Family::opaque};  // of lanes that meet at different instructions
  const std::vector<Instruction>& code = warp_.block().grid().program().code;
  const bool is_listed = !std::less()(&instruction, code.data()) && !std::less()(&code.back(), &instruction);
  instruction_ = &instruction;
  meaning_ = is_listed ? &call_.meanings()[&instruction - code.data()] : &joint;
  addresses_.reset();
  accessed_.reset();
  for (int i = 0; meaning_->family != Family::opaque && i < input_count(); ++i) {
    if (input(i).is_wide()) {
      std::copy_n(warp_.lanes<uint64_t>(input(i)), kLanes, inputs_[i].begin());
    } else {
      std::copy_n(warp_.lanes(input(i)), kLanes, inputs_[i].begin());
    }
  }
}

void WarpTrace::after() {
  const Family family = meaning_->family;
  if (accessed_ && (family == Family::memory || family == Family::copy)) return follow_access();
  if (instruction_->output_count == 0) return;
  switch (family) {
    case Family::floating: return follow_floating();
    case Family::select: return follow_select();
    case Family::shuffle: return follow_shuffle();
    case Family::transpose: return follow_transpose();
    case Family::mma: return follow_mma();
    case Family::opaque: return forget(*instruction_, warp_.active());
    default: break;
  }
  if (instruction_->output_count > 1) return forget(*instruction_, warp_.active());
  follow_bytes();
  follow_integers();
}

void WarpTrace::forget(const Instruction& instruction, Mask lanes) {
  for (int i = 0; i < instruction.output_count; ++i) {
    numbers_.clear(instruction.operands[i], lanes);
    offsets_.clear(instruction.operands[i], lanes);
  }
}

void WarpTrace::set_numbers(Ref ref, int lane, const ByteTags& tags) {
  if (std::ranges::any_of(tags, [](NumberTag tag) { return tag.story != 0; })) {
    numbers_.set(ref, lane, tags);
  } else {
    numbers_.clear(ref, bit_of(lane));
  }
}

void WarpTrace::set_offset(Ref ref, int lane, const OffsetTag& tag) {
  if (tag.wrap.at != nullptr || tag.load.at != nullptr) {
    offsets_.set(ref, lane, tag);
  } else {
    offsets_.clear(ref, bit_of(lane));
  }
}

void WarpTrace::follow_select() {
  const Mask tagged = tagged_inputs(numbers_) | tagged_inputs(offsets_);
  forget(*instruction_, warp_.active() & ~tagged);
  for_lanes(tagged, [&](int lane) {
    const Ref chosen = input((inputs_[2][lane] & 1U) != 0 ? 0 : 1);
    set_numbers(output(), lane, numbers_.get(chosen, lane));
    set_offset(output(), lane, offsets_.get(chosen, lane));
  });
}

// To learn where each value came from, it shuffles the lanes' own numbers in the scratch registers.
void WarpTrace::follow_shuffle() {
  if (tagged_inputs(numbers_) == 0 && tagged_inputs(offsets_) == 0)
    return forget(*instruction_, warp_.active());
  Instruction again = *instruction_;
  for (int i = 0; i < 5; ++i) {
    again.operands[i] = Ref(i * 8 * kLanes, false, false);
    if (i >= 3) std::ranges::copy(inputs_[i - 2], warp_.lanes(again.operands[i]));
  }
  std::iota(warp_.lanes(again.operands[2]), warp_.lanes(again.operands[2]) + kLanes, 0);
  again.run(again, warp_);
  PerLane<ByteTags> numbers;
  PerLane<OffsetTag> offsets;
  for_lanes(warp_.active(), [&](int lane) {
    const uint32_t source = warp_.lanes(again.operands[0])[lane];
    if (source >= kLanes) return;  // it takes no part
    numbers[lane] = numbers_.get(input(0), static_cast<int>(source));
    offsets[lane] = offsets_.get(input(0), static_cast<int>(source));
  });
  forget(*instruction_, warp_.active());
  for_lanes(warp_.active(), [&](int lane) {
    set_numbers(output(), lane, numbers[lane]);
    set_offset(output(), lane, offsets[lane]);
  });
}

void WarpTrace::follow_transpose() {
  PerLane<ByteTags> tags;
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int byte = 0; byte < 4; ++byte) {
      const int row = lane % 4 * 2 + byte / 2;
      const int column = lane / 4;
      tags[lane][byte] = numbers_.get(input(0), row * 4 + column / 2)[column % 2 * 2 + byte % 2];
    }
  }
  forget(*instruction_, kAllLanes);
  for (int lane = 0; lane < kLanes; ++lane) set_numbers(output(), lane, tags[lane]);
}

// Compilers pack, widen and negate numbers with shifts and masks. So a byte of the output takes the tag of a
// byte of an input that has its value, but for the sign.
void WarpTrace::follow_bytes() {
  const Mask tagged = tagged_inputs(numbers_);
  numbers_.clear(output(), warp_.active() & ~tagged);
  const int bytes = output().is_wide() ? 8 : 4;
  const bool packs = meaning_->opcode == "mov" && input_count() == 2;
  for_lanes(tagged, [&](int lane) {
    ByteTags tags;
    for (int to = 0; to < bytes; ++to) {
      const uint64_t value = result(lane) >> (8 * to);
      if (!may_be_non_finite(value)) continue;
      const auto take = [&](int index, int from) {
        if (tags[to].story == 0 && ((inputs_[index][lane] >> (8 * from) ^ value) & 0x7fU) == 0)
          tags[to] = numbers_.get(input(index), lane)[from];
      };
      if (meaning_->operation == Operation::permute && input_count() == 3) {
        const auto digit = static_cast<int>(inputs_[2][lane] >> (4 * to) & 0xfU);
        if (digit < 8) take(digit / 4, digit % 4);
      } else if (packs) {
        const int half = meaning_->to == Type::b16 ? 1 : bytes / 2;
        if (to < 2 * half) take(to / half, to % half);
      } else {
        for (int i = 0; i < input_count(); ++i) {
          for (int distance = 0; distance < 8; ++distance) take(i, (to + distance) % 8);
        }
      }
    }
    set_numbers(output(), lane, tags);
  });
}

}  // namespace attncheck::emulator::ptx::tracing
