#include "emulator/ptx/machine/thread_block.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>

#include "emulator/ptx/text/types.h"
#include "emulator/ptx/trace/block_trace.h"

namespace attncheck::emulator::ptx {
namespace {

// A warp's turn is 2^n steps, with n drawn below this. Short turns show races in global memory by their
// effect, and long ones keep its registers in the host's cache.
constexpr int kTurnBits = 13;

int warps_of(const Launch& launch) { return (launch.threads + kLanes - 1) / kLanes; }

int random_member(Mask mask, KeyedRandom random) {
  for (int64_t skipped = random.below(std::popcount(mask)); skipped > 0; --skipped) mask &= mask - 1;
  return first_of(mask);
}

}  // namespace

ThreadBlock::ThreadBlock(Grid& grid)
    : grid_(grid),
      shared_(
          grid.launch().shared_bytes, warps_of(grid.launch()),
          [this](const Conflict& conflict) { grid_.note_race(index_, conflict); },
          [this](Location location, int thread, uint32_t offset) {
            return grid_.note_unwritten_read(index_, location, thread, offset);
          },
          [this](int thread, PendingLoad load) { recorder_->count_arrival(thread, load); }),
      local_stride_(aligned_up(grid.program().local_bytes, kCellBytes)),
      local_(local_stride_ * grid.launch().threads),
      recorder_(grid.options().count ? std::make_unique<Recorder>() : nullptr) {
  for (int warp = 0; warp < warps_of(grid.launch()); ++warp) warps_.emplace_back(*this, grid.program(), warp);
  if (grid.options().trace != nullptr)
    trace_ = std::make_unique<tracing::BlockTrace>(*grid.options().trace, *this, warps_);
}

ThreadBlock::~ThreadBlock() = default;

void ThreadBlock::start(const Grid::Index& index, KeyedRandom random) {
  index_ = index;
  random_ = random;
  live_ = first_lanes(static_cast<int>(warps_.size()));
  blocked_ = 0;
  for (Warp& warp : warps_) warp.start(first_lanes(grid_.launch().threads - warp.thread(0)));
  barriers_ = {};
  split_ = {};
  memory_barriers_.clear();
  shared_.start_block();
  std::ranges::fill(local_, kPoison);
  if (recorder() != nullptr) recorder_->start_block(grid_.launch());
  if (grid_.trace() != nullptr) trace_->start();
}

bool ThreadBlock::run() {
  for (Mask stalled = 0; live_ != 0;) {
    if (live_ == blocked_) fail_in_deadlock();
    const Mask ready = live_ & ~blocked_ & ~stalled;
    if (ready == 0) return false;
    random_ = random_[0];
    const int warp = random_member(ready, random_[1]);
    const int64_t turn = grid_.allow_steps(int64_t{1} << random_[2].below(kTurnBits));
    int64_t left = turn;
    const Warp::Stop stop = warps_[warp].run(left);
    grid_.count_steps(turn - left);
    if (stop == Warp::Stop::stalled) stalled |= bit_of(warp);
    if (stop != Warp::Stop::ended) continue;
    live_ &= ~bit_of(warp);
    for (Barrier& barrier : barriers_) release_if_complete(barrier);
  }
  return true;
}

void ThreadBlock::arrive(Warp& warp, const Instruction& instruction, const Arrival& arrival) {
  const int thread = warp.thread(first_of(warp.active()));
  const auto whole_block = static_cast<uint32_t>(warps_.size()) * kLanes;
  if (arrival.barrier >= kBarriers || arrival.threads % kLanes != 0) {
    fail(FaultKind::divergence, thread, instruction.location,
         fmt::format("barrier {} for {} threads: expected a barrier below {}, and whole warps",
                     arrival.barrier, arrival.threads, kBarriers));
  }
  Barrier& barrier = barriers_[arrival.barrier];
  const bool is_syncthreads =
      arrival.barrier == 0 && arrival.threads == 0 && instruction.flow == Flow::aligned;
  if (barrier.arrived++ == 0) {
    barrier.is_syncthreads = is_syncthreads;
    barrier.threads = arrival.threads;
    barrier.location = instruction.location;
  }
  const auto or_all = [&](uint32_t threads) { return threads == 0 ? whole_block : threads; };
  if (or_all(arrival.threads) != or_all(barrier.threads)) {
    fail(
        FaultKind::divergence, thread, instruction.location,
        fmt::format("divergent barrier: barrier {} is for {} threads here, and for {} at {}", arrival.barrier,
                    or_all(arrival.threads), or_all(barrier.threads), describe(barrier.location)));
  }
  if (is_syncthreads && barrier.is_syncthreads) note_split(barrier, warp, instruction);
  barrier.votes.ayes += arrival.ayes;
  barrier.votes.noes += arrival.noes;
  shared_.clocks().release(warp.index(), barrier.clock);
  if (arrival.waits) {
    barrier.waiting |= bit_of(warp.index());
    blocked_ |= bit_of(warp.index());
    warp.wait_at_barrier();
  }
  release_if_complete(barrier);
}

// A card pairs any two __syncthreads, so a kernel works if it has one in each arm of a branch. A split is
// thus reported only once one of its warps passes a barrier that another has ended without. The compiler may
// copy a barrier, so only lines of the source can tell two apart.
void ThreadBlock::note_split(const Barrier& barrier, const Warp& warp, const Instruction& instruction) {
  const Program& program = grid_.program();
  if (split_.warps == 0 && instruction.location != barrier.location &&
      program.is_in_source(instruction.location) && program.is_in_source(barrier.location))
    split_ = {barrier.waiting | bit_of(warp.index()), warp.thread(first_of(warp.active())),
              instruction.location, barrier.location};
}

// As on a card, warps that have ended count as arrived at a barrier that gives no number of threads.
void ThreadBlock::release_if_complete(Barrier& barrier) {
  const int wanted = barrier.threads == 0 ? std::popcount(live_) : static_cast<int>(barrier.threads / kLanes);
  if (barrier.arrived == 0 || barrier.arrived < wanted) return;
  if (barrier.is_syncthreads && (split_.warps & live_) != 0 && (split_.warps & ~live_) != 0)
    grid_.note_split_barrier(index_, split_.thread, split_.location, split_.other);
  if (barrier.waiting == live_) shared_.pass_block_barrier();
  for_lanes(barrier.waiting, [&](int warp) {
    shared_.clocks().acquire(warp, barrier.clock);
    votes_[warp] = barrier.votes;
  });
  blocked_ &= ~barrier.waiting;
  barrier = {};
}

void ThreadBlock::fence(const Warp& warp) {
  shared_.clocks().release(warp.index(), fences_);
  if (warp.has_polled()) shared_.clocks().acquire(warp.index(), fences_);
}

void ThreadBlock::fail_in_deadlock() const {
  const Barrier* first = nullptr;
  std::string waits;
  for (const Barrier& barrier : barriers_) {
    if (barrier.waiting == 0) continue;
    if (first == nullptr) first = &barrier;
    waits +=
        fmt::format("{}barrier {} at {} has {} of {} threads", waits.empty() ? "" : ", and ",
                    &barrier - barriers_.data(), describe(barrier.location), barrier.arrived * kLanes,
                    barrier.threads == 0 ? std::popcount(live_) * kLanes : static_cast<int>(barrier.threads));
  }
  fail(FaultKind::deadlock, first_of(first->waiting) * kLanes, first->location,
       "deadlock: every warp waits, but " + waits);
}

std::string ThreadBlock::describe(Location location) const {
  return to_string(grid_.program().chain_of(location));
}

void ThreadBlock::fail(FaultKind kind, int thread, Location location, const std::string& what,
                       const char* tensor) const {
  Fault fault = grid_.fault(kind, index_, thread, location, what);
  if (tensor != nullptr) fault.tensor = tensor;
  throw std::move(fault);
}

}  // namespace attncheck::emulator::ptx
