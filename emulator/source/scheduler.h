// How the lanes of a warp take turns. Each runs to the next warp instruction or barrier and hands over to its
// neighbour; the last one carries the instruction out, or goes back to the block's scheduler.
#pragma once

#include <array>
#include <bit>

#include "emulator/device/block.h"
#include "emulator/source/fiber.h"
#include "emulator/source/machine.h"

namespace attncheck::emulator::source {

// A source location is the address of a row in the compiler's table of them, so it serves as its own id. One
// place in the source may have a row in each unit that was compiled.
inline Site site_of(Location location) { return std::bit_cast<Site>(location); }

// Works on what the lanes have put aside for it, and fills scheduler.results.
using Instruction = void (*)();

// Stand-ins for an instruction, which are never called.
void at_barrier();
void at_end();

// Where a thread is waiting.
struct Stop {
  Instruction instruction = nullptr;
  Location location;
};

struct Scheduler {
  const Kernel* kernel = nullptr;
  MatrixUnit matrix_unit{};
  int last_lane = 0;
  LaneMask whole_warp = 0;
  Stop warp_stop;  // that of the running warp's first lane
  Block block;
  alignas(64) Lanes<SwitchValue> results{};
  std::array<Fiber, kMostThreads> fibers;
};

extern Scheduler scheduler;

inline int running_lane() { return running.thread & scheduler.last_lane; }

// Does all that converge() does, in any lane.
template <class Result>
Result converge_slowly(Instruction instruction, Location location);

// Waits for the whole warp to arrive here, and gives this lane's result.
template <class Result>
[[gnu::always_inline]] inline Result converge(Instruction instruction, Location location) {
  const int lane = running_lane();
  if (lane == 0 || lane == scheduler.last_lane || instruction != scheduler.warp_stop.instruction ||
      site_of(location) != site_of(scheduler.warp_stop.location)) {
    return converge_slowly<Result>(instruction, location);
  }
  Fiber* self = &scheduler.fibers[running.thread++];
  return self->switch_to<Result>(self[1], scheduler.results[lane + 1]);
}

}  // namespace attncheck::emulator::source
