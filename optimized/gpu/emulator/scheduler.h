// How the lanes of a warp take turns. Each runs to the next warp instruction or barrier and hands over to its
// neighbour; the last one carries the instruction out, or goes back to the block's scheduler.
#pragma once

#include <array>
#include <bit>
#include <string>

#include "optimized/gpu/emulator/fiber.h"
#include "optimized/gpu/emulator/machine.h"

namespace attncheck::gpu::emulator {

inline constexpr int kMostThreads = 1024;
inline constexpr int kMostLanes = kAmd.lanes;

// Works on what the lanes have put aside for it, and fills scheduler.results.
using Instruction = void (*)();

// Stand-ins for an instruction, which are never called.
void at_barrier();
void at_end();

// Sites with the same bits are the same. The reverse need not hold.
inline uintptr_t bits_of(Site site) { return std::bit_cast<uintptr_t>(site); }

// Where a thread is waiting.
struct Stop {
  Instruction instruction = nullptr;
  Site site;
};

struct Scheduler {
  const Launch* launch = nullptr;
  int last_lane = 0;
  Stop warp_stop;  // that of the running warp's first lane
  alignas(64) std::array<SwitchValue, kMostLanes> results{};
  std::array<Fiber, kMostThreads> fibers;
};

extern Scheduler scheduler;

inline int running_lane() { return position.thread & scheduler.last_lane; }

[[noreturn]] void fail(std::string&& what, Site site, bool invalid_access = false);
std::string to_string(Site site);

// Does all that converge() does, in any lane.
template <class Result>
Result converge_slowly(Instruction instruction, Site site);

// Waits for the whole warp to arrive here, and gives this lane's result.
template <class Result>
[[gnu::always_inline]] inline Result converge(Instruction instruction, Site site) {
  const int lane = running_lane();
  if (lane == 0 || lane == scheduler.last_lane || instruction != scheduler.warp_stop.instruction ||
      bits_of(site) != bits_of(scheduler.warp_stop.site)) {
    return converge_slowly<Result>(instruction, site);
  }
  Fiber* self = &scheduler.fibers[position.thread++];
  return self->switch_to<Result>(self[1], scheduler.results[lane + 1]);
}

}  // namespace attncheck::gpu::emulator
