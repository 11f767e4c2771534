// One block of a launch: its warps, its memory and its barriers. It can be started again as another block.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/keyed_random.h"
#include "emulator/device/recorder.h"
#include "emulator/ptx/machine/grid.h"
#include "emulator/ptx/machine/shared_memory.h"
#include "emulator/ptx/machine/warp.h"

namespace attncheck::emulator::ptx {

namespace tracing {
class BlockTrace;
}

// What a warp brings to a barrier.
struct Arrival {
  uint32_t barrier;
  uint32_t threads;  // that it waits for, or 0 for all that have not ended
  bool waits;
  int ayes, noes;  // for bar.red
};

// An mbarrier. Its bytes in shared memory are opaque, so its state is kept apart.
struct MemoryBarrier {
  int64_t expected = 0, pending = 0;  // arrivals in each phase, and those still to come in this one
  uint64_t phase = 0;
  Clock arrivals{};   // so far
  Clock completed{};  // up to the end of the last phase
};

class ThreadBlock {
 public:
  static constexpr uint32_t kBarriers = 16;

  struct Votes {
    int ayes = 0, noes = 0;
  };

  explicit ThreadBlock(Grid& grid);
  ~ThreadBlock();

  void start(const Grid::Index& index, KeyedRandom random);

  // True once the block has ended. False if it seems to wait for another block, and is to be run again later.
  bool run();

  Counters take_counters() { return recorder_ == nullptr ? Counters() : recorder_->take_counters(); }

  // The rest is for the handlers of instructions.

  Grid& grid() const { return grid_; }
  const Grid::Index& index() const { return index_; }
  SharedMemory& shared() { return shared_; }
  std::byte* local_memory(int thread) { return local_.data() + thread * local_stride_; }
  Recorder* recorder() const { return grid_.is_counting() ? recorder_.get() : nullptr; }

  void arrive(Warp& warp, const Instruction& instruction, const Arrival& arrival);
  std::map<const std::byte*, MemoryBarrier>& memory_barriers() { return memory_barriers_; }
  Votes votes(const Warp& warp) const { return votes_[warp.index()]; }  // at its last barrier

  // Any fence is taken to order what came before it with what follows any later fence of a warp that has read
  // a flag. Which flag is not checked. That can hide a race, but lets threads hand data over.
  void fence(const Warp& warp);

  std::string describe(Location location) const;
  [[noreturn, gnu::cold]] void fail(FaultKind kind, int thread, Location location, const std::string& what,
                                    const char* tensor = nullptr) const;

 private:
  struct Barrier {
    int arrived = 0;  // warps
    uint32_t threads = 0;
    Mask waiting = 0;
    Votes votes;
    Clock clock{};
    Location location = 0;        // of the first to arrive
    bool is_syncthreads = false;  // likewise
  };

  // Two warps that met at different __syncthreads of the source.
  struct Split {
    Mask warps = 0;
    int thread = 0;
    Location location = 0, other = 0;  // the thread's, and the other warp's
  };

  void note_split(const Barrier& barrier, const Warp& warp, const Instruction& instruction);
  void release_if_complete(Barrier& barrier);
  [[noreturn]] void fail_in_deadlock() const;

  Grid& grid_;
  Grid::Index index_{};
  KeyedRandom random_{0};
  std::deque<Warp> warps_;
  Mask live_ = 0;
  Mask blocked_ = 0;
  SharedMemory shared_;
  int64_t local_stride_;
  std::vector<std::byte> local_;
  std::array<Barrier, kBarriers> barriers_{};
  std::map<const std::byte*, MemoryBarrier> memory_barriers_;
  PerLane<Votes> votes_{};
  Clock fences_{};
  Split split_;  // the first
  std::unique_ptr<Recorder> recorder_;
  std::unique_ptr<tracing::BlockTrace> trace_;
};

}  // namespace attncheck::emulator::ptx
