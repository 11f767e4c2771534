// One warp: its registers, and where in the program each of its lanes is.
//
// Lanes that are at one instruction run it together. Of the paths that a branch has parted, the one furthest
// back runs first, so they meet again. At a barrier or a warp instruction, lanes wait for those that they
// name.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "emulator/ptx/decode/program.h"
#include "emulator/ptx/machine/lanes.h"

namespace attncheck::emulator::ptx {

class ThreadBlock;

namespace tracing {
class WarpTrace;
}

class Warp {
 public:
  enum class Stop : uint8_t {
    preempted,
    at_barrier,
    stalled,  // it seems to wait, in a loop, for another warp or block
    ended,
  };

  Warp(ThreadBlock& block, const Program& program, int index);
  Warp(const Warp&) = delete;
  Warp& operator=(const Warp&) = delete;

  void start(Mask lanes);
  void set_trace(tracing::WarpTrace* trace) { trace_ = trace; }  // until it starts again

  // Takes one from `steps` for each warp-instruction, and stops at 0.
  Stop run(int64_t& steps);

  // The rest is for the handlers of instructions.

  ThreadBlock& block() const { return block_; }
  tracing::WarpTrace* trace() const { return trace_; }  // or null
  int index() const { return index_; }
  int thread(int lane) const { return index_ * kLanes + lane; }
  Mask active() const { return active_; }          // the lanes that run this instruction
  bool has_polled() const { return has_polled_; }  // with an atomic or a volatile load, in this block

  template <class Word = uint32_t>
  Word* lanes(Ref ref) const {
    return reinterpret_cast<Word*>(banks_[ref.is_constant() ? 1 : 0] + ref.place());
  }

  // Records which way the condition of a selp went.
  void note_choice(const Instruction& instruction, Ref condition);

  // Stops the warp after this instruction. Its block runs it again once the barrier is complete.
  void wait_at_barrier() { is_at_barrier_ = true; }

 private:
  struct Path {
    enum class State : uint8_t { ready, stalled, waiting };

    uint32_t next;  // the index of its next instruction
    Mask lanes;
    State state = State::ready;
  };

  struct Poll {
    const Instruction* instruction = nullptr;
    uint64_t value = 0;
    int repeats = 0;
  };

  void run_path(uint32_t next, Mask lanes, uint32_t limit, int64_t& steps);
  void execute(const Instruction& instruction, Mask lanes);
  void execute_partly(const Instruction& instruction);
  [[gnu::noinline]] void execute_traced(const Instruction& instruction);
  bool is_waiting_loop(const Instruction& instruction, Mask lanes);

  // In meeting.cpp.
  bool is_whole_meeting(const Instruction& instruction, Mask lanes) const;
  void execute_meeting(const Instruction& instruction, Mask lanes);
  Mask lanes_wanted(const Instruction& instruction, int lane) const;
  Mask lanes_come(const Path& path, Mask wanted) const;
  void hold_meeting(uint32_t at, Mask lanes);
  bool hold_next_meeting();
  [[noreturn]] void fail_to_meet() const;

  std::array<std::byte*, 2> banks_{};  // registers and constants
  Mask active_ = 0;
  Mask live_ = 0;
  bool is_at_barrier_ = false;
  bool has_polled_ = false;
  tracing::WarpTrace* trace_ = nullptr;
  int index_;
  ThreadBlock& block_;
  const Program& program_;
  uint8_t* reached_;
  std::vector<Path> paths_;
  std::vector<RegisterLine> registers_;
  std::array<Poll, 8> polls_{};  // the latest, by the index of the instruction
  int64_t steps_since_stall_ = 0;
};

// Copies the lanes of `mask` from one register to another.
void copy_lanes(void* to, const void* from, bool wide, Mask mask);

}  // namespace attncheck::emulator::ptx
