// What all the blocks of a launch share, and the order in which they run.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "emulator/device/launch.h"
#include "emulator/ptx/decode/program.h"
#include "emulator/ptx/launch.h"
#include "emulator/ptx/machine/access_history.h"
#include "emulator/ptx/machine/journal.h"

namespace attncheck::emulator::ptx {

class ThreadBlock;

class Grid {
 public:
  using Index = std::array<int, 3>;

  Grid(const Module& module, const Program& program, const LaunchOptions& options, Launch launch);
  ~Grid();

  LaunchResult run();

  // The rest is for its blocks.

  const Program& program() const { return program_; }
  const LaunchOptions& options() const { return options_; }
  const Launch& launch() const { return launch_; }
  std::byte* parameters() { return parameters_.data(); }
  Journal* journal() { return launch_.shared_bytes > 0 ? &journal_ : nullptr; }
  bool is_counting() const { return options_.count && !rerun_; }
  tracing::CallTrace* trace() const { return rerun_ ? nullptr : options_.trace; }
  int64_t steps() const { return result_.steps; }
  uint8_t* reached() { return reached_.data(); }  // KernelCoverage's flags, for each instruction

  // Where cooperative groups keep the barrier of the grid; null unless the launch is cooperative.
  const void* workspace() const { return options_.cooperative ? workspace_.data() : nullptr; }

  // The tensor or variable that holds an access, or else the nearest tensor.
  const Buffer& buffer_of(const void* address, int bytes) const;

  // Throws CannotRun once the budget is spent.
  int64_t allow_steps(int64_t wanted) const;
  void count_steps(int64_t steps) { result_.steps += steps; }

  void print(const std::string& text);
  void note_race(const Index& block, const Conflict& conflict);
  void note_split_barrier(const Index& block, int thread, Location location, Location other);

  // A thread read there the bytes of its next compare-and-swap. The swap catches a stale value, so the
  // load does not race with atomics.
  void note_guess(Location location) { guesses_.insert(location); }

  // Gives the word that the bytes are to hold.
  uint32_t note_unwritten_read(const Index& block, Location location, int thread, uint32_t offset);

  Fault fault(FaultKind kind, const Index& block, int thread, Location location,
              const std::string& what) const;

 private:
  struct UnwrittenRead {
    Index block;
    int thread;
    uint32_t offset;
  };

  // A block, and those that were started while it waited for them.
  struct Wave {
    int64_t first;  // its place in the order
    int64_t steps_before;
  };

  // What unwritten memory holds in a second run.
  enum class Fill : uint8_t { large, negated, one };

  // How a second run of a wave differs from the first.
  struct Rerun {
    bool refills_all = false;  // reads of unwritten memory get other bytes
    Location refilled = 0;     // or only these do
    int64_t order = 0;         // of the warps
    Fill fill = Fill::large;
  };

  struct Outcome {
    uint64_t effect = 0;  // on global memory, as a hash
    int64_t steps = 0;
    bool has_failed = false;
  };

  std::string message(const Index& block, int thread, Location location, const std::string& what) const;
  bool has_block(int64_t place) const { return place < blocks_; }
  int64_t block_at(int64_t place);
  ThreadBlock* start_block(int64_t place);
  int64_t run_wave(int64_t first);
  Outcome run_again(const Wave& wave, const Rerun& rerun);
  uint64_t undo_stores();
  Location find_used_read(const Wave& wave, uint64_t effect, Fill fill);
  void add_race(const Index& block, int thread, Location location, Location other, const std::string& what);
  void add_race(const Index& block, const Conflict& conflict);
  void settle_held_races();
  void check_unwritten_reads(const Wave& wave);

  const Module& module_;
  const Program& program_;
  const LaunchOptions& options_;
  Launch launch_;
  int64_t blocks_;
  size_t most_resident_;
  int64_t step_limit_;
  std::vector<std::byte> parameters_;
  std::array<uint64_t, 2> workspace_{};
  Buffer workspace_buffer_;
  LaunchResult result_;
  std::vector<uint8_t> reached_ = std::vector<uint8_t>(program_.code.size());

  std::vector<int64_t> window_;  // the order of the blocks from window_start_ on
  int64_t window_start_ = -1;
  std::vector<std::unique_ptr<ThreadBlock>> all_;
  std::vector<ThreadBlock*> idle_;

  std::set<std::pair<Location, Location>> races_;
  // Plain reads against atomics, by their places. They wait for the wave's end, when its guesses are known.
  std::map<std::pair<Location, Location>, std::pair<Index, Conflict>> held_races_;
  std::set<Location> guesses_;
  std::set<Location> fully_refilled_;  // reads of unwritten memory that have had every Fill
  Journal journal_;
  std::map<Location, UnwrittenRead> unwritten_reads_;  // the first of this wave at each place
  std::optional<Rerun> rerun_;
};

}  // namespace attncheck::emulator::ptx
