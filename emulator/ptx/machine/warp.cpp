#include "emulator/ptx/machine/warp.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <utility>

#include "emulator/ptx/machine/thread_block.h"
#include "emulator/ptx/trace/block_trace.h"

namespace attncheck::emulator::ptx {
namespace {

constexpr uint32_t kNowhere = std::numeric_limits<uint32_t>::max();

// A path stalls when it has polled one value this often. A wrong guess only changes the order of execution.
constexpr int kPollsBeforeStall = 8;

// And after this many steps in any case, for a loop that waits with a plain load.
constexpr int64_t kStepsBeforeStall = 1 << 20;

template <class Word>
void blend_lanes(Word* __restrict to, const Word* __restrict from, Mask mask) {
  for (int lane = 0; lane < kLanes; ++lane) {
    const Word chosen = Word{0} - ((mask & kLaneBits[lane]) != 0 ? 1 : 0);
    to[lane] = (from[lane] & chosen) | (to[lane] & ~chosen);
  }
}

}  // namespace

void copy_lanes(void* to, const void* from, bool wide, Mask mask) {
  if (wide) {
    blend_lanes(static_cast<uint64_t*>(to), static_cast<const uint64_t*>(from), mask);
  } else {
    blend_lanes(static_cast<uint32_t*>(to), static_cast<const uint32_t*>(from), mask);
  }
}

Warp::Warp(ThreadBlock& block, const Program& program, int index)
    : index_(index),
      block_(block),
      program_(program),
      reached_(block.grid().reached()),
      registers_(program.register_bytes / sizeof(RegisterLine)) {
  // No instruction has a constant for an output.
  banks_ = {reinterpret_cast<std::byte*>(registers_.data()),
            reinterpret_cast<std::byte*>(const_cast<RegisterLine*>(program.constants.data()))};
}

void Warp::start(Mask lanes) {
  live_ = lanes;
  trace_ = nullptr;
  is_at_barrier_ = false;
  paths_.assign(1, {0, lanes});
  polls_ = {};
  has_polled_ = false;
  steps_since_stall_ = 0;
  std::fill_n(banks_[0], program_.undefined_bytes, std::byte{0});
}

void Warp::note_choice(const Instruction& instruction, Ref condition) {
  constexpr uint8_t kBoth = KernelCoverage::kChoseFirst | KernelCoverage::kChoseSecond;
  uint8_t& reached = reached_[&instruction - program_.code.data()];
  if ((reached & kBoth) == kBoth) return;
  const uint32_t* const predicate = lanes(condition);
  const Mask set = lanes_where([&](int lane) { return predicate[lane] & 1U; });
  if ((active_ & set) != 0) reached |= KernelCoverage::kChoseFirst;
  if ((active_ & ~set) != 0) reached |= KernelCoverage::kChoseSecond;
}

void Warp::execute_partly(const Instruction& instruction) {
  std::array<std::array<RegisterLine, 2>, Instruction::kMostOutputs> before;
  for (int i = 0; i < instruction.output_count; ++i) {
    const auto* lines = lanes<RegisterLine>(instruction.operands[i]);
    before[i][0] = lines[0];
    if (instruction.operands[i].is_wide()) before[i][1] = lines[1];
  }
  instruction.run(instruction, *this);
  for (int i = 0; i < instruction.output_count; ++i)
    copy_lanes(lanes(instruction.operands[i]), &before[i], instruction.operands[i].is_wide(), ~active_);
}

void Warp::execute_traced(const Instruction& instruction) {
  trace_->before(instruction);
  execute_partly(instruction);
  trace_->after();
}

void Warp::execute(const Instruction& instruction, Mask lanes) {
  active_ = lanes;
  try {
    if (trace_ != nullptr) [[unlikely]] {
      execute_traced(instruction);
    } else if (lanes == live_) {
      instruction.run(instruction, *this);
    } else {
      execute_partly(instruction);
    }
  } catch (Fault& fault) {
    fault.spot.statement = instruction.statement;
    if (trace_ != nullptr) trace_->note_fault(fault);
    throw;
  }
}

bool Warp::is_waiting_loop(const Instruction& instruction, Mask lanes) {
  uint64_t value = lanes;
  for (int i = 0; i < instruction.operand_count; ++i) {  // what it read, and from where
    const Ref ref = instruction.operands[i];
    value = value * 31 +
            (ref.is_wide() ? this->lanes<uint64_t>(ref)[first_of(lanes)] : this->lanes(ref)[first_of(lanes)]);
  }
  Poll& poll = polls_[(&instruction - program_.code.data()) % polls_.size()];
  if (poll.instruction != &instruction || poll.value != value) poll = {&instruction, value};
  return ++poll.repeats % kPollsBeforeStall == 0;
}

// Runs until the lanes part, wait or end, or have caught up with another path at `limit`.
void Warp::run_path(uint32_t next, Mask lanes, uint32_t limit, int64_t& steps) {
  const Instruction* const code = program_.code.data();
  int64_t left = steps;
  Path::State state = Path::State::ready;
  while (next < limit && left > 0) {
    uint8_t& reached = reached_[next];
    const Instruction& instruction = code[next++];
    left -= instruction.steps;
    Mask chosen = lanes;
    if (instruction.guard != Guard::none) {
      const uint32_t* const predicate = this->lanes(instruction.predicate);
      const Mask set = lanes_where([&](int lane) { return predicate[lane] & 1U; });
      chosen &= instruction.guard == Guard::if_true ? set : ~set;
      if (chosen != lanes) reached |= KernelCoverage::kSkipped;
      if (chosen == 0) continue;
    }
    reached |= KernelCoverage::kRan;
    if (instruction.flow == Flow::plain) [[likely]] {
      execute(instruction, chosen);
    } else if (instruction.flow == Flow::branch && chosen == lanes) {
      next = instruction.detail<BranchTarget>().index;
    } else if (instruction.flow == Flow::poll) {
      has_polled_ = true;
      execute(instruction, chosen);
      if (!is_waiting_loop(instruction, chosen)) continue;
      state = Path::State::stalled;
      break;
    } else if (instruction.flow >= Flow::members && is_whole_meeting(instruction, chosen)) {
      execute_meeting(instruction, chosen);
      if (is_at_barrier_) break;
    } else {
      lanes &= ~chosen;
      if (instruction.flow == Flow::exit) live_ &= ~chosen;
      if (instruction.flow == Flow::branch)
        paths_.push_back({instruction.detail<BranchTarget>().index, chosen});
      if (instruction.flow >= Flow::members) paths_.push_back({next - 1, chosen, Path::State::waiting});
      break;
    }
  }
  steps_since_stall_ += steps - left;
  steps = left;
  if (steps_since_stall_ > kStepsBeforeStall) {
    steps_since_stall_ = 0;
    state = Path::State::stalled;
  }
  if (lanes != 0) paths_.push_back({next, lanes, state});
}

Warp::Stop Warp::run(int64_t& steps) {
  for (;;) {
    while (hold_next_meeting()) {
    }
    if (std::exchange(is_at_barrier_, false)) return Stop::at_barrier;
    if (paths_.empty()) return Stop::ended;
    if (steps <= 0) return Stop::preempted;

    uint32_t next = kNowhere;
    for (const Path& path : paths_)
      next = path.state == Path::State::ready ? std::min(next, path.next) : next;
    if (next == kNowhere) break;
    Mask lanes = 0;
    uint32_t limit = kNowhere;
    std::erase_if(paths_, [&](const Path& path) {
      if (path.state != Path::State::ready) return false;
      if (path.next == next) lanes |= path.lanes;
      if (path.next != next) limit = std::min(limit, path.next);
      return path.next == next;
    });
    run_path(next, lanes, limit, steps);
  }
  if (std::ranges::count(paths_, Path::State::stalled, &Path::state) == 0) fail_to_meet();
  for (Path& path : paths_) path.state = path.state == Path::State::stalled ? Path::State::ready : path.state;
  return Stop::stalled;
}

}  // namespace attncheck::emulator::ptx
