// Launches, blocks and barriers. A warp runs until it reaches a barrier or ends.
#include "emulator/source/scheduler.h"

#include <fmt/core.h>

#include <algorithm>
#include <exception>
#include <filesystem>
#include <mutex>
#include <numeric>
#include <random>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/device_error.h"
#include "emulator/device/launch.h"

namespace attncheck::emulator::source {
namespace {

Fiber host;
std::exception_ptr failure;  // on its way from a fiber to the host

std::string to_string(Location location) {
  return fmt::format("{}:{}", std::filesystem::path(location.file_name()).filename().string(),
                     location.line());
}

std::string name_site(Site site) { return to_string(std::bit_cast<Location>(site)); }

bool same(const Stop& a, const Stop& b) {
  return a.instruction == b.instruction && a.location.line() == b.location.line() &&
         a.location.column() == b.location.column() &&
         (a.location.file_name() == b.location.file_name() ||
          std::string_view(a.location.file_name()) == b.location.file_name());
}

std::string describe(const Stop& stop) {
  if (stop.instruction == at_end) return "has ended";
  return fmt::format("is at the {} at {}", stop.instruction == at_barrier ? "barrier" : "warp instruction",
                     to_string(stop.location));
}

[[noreturn, gnu::cold, gnu::noinline]] void fail_divergence(Stop mine) {
  const Stop other = scheduler.warp_stop;
  const bool barrier = mine.instruction == at_barrier || other.instruction == at_barrier;
  scheduler.block.fail(
      running.thread, Site::none,
      fmt::format("divergent {}: this thread {}, but thread {} {}", barrier ? "barrier" : "warp",
                  describe(mine), running.thread - running_lane(), describe(other)));
}

// Moves on to whoever runs next.
[[gnu::noinline]] Fiber& arrive(Stop stop) {
  const int lane = running_lane();
  if (lane == 0) {
    scheduler.warp_stop = stop;
  } else if (!same(stop, scheduler.warp_stop)) {
    fail_divergence(stop);
  }
  if (lane < scheduler.last_lane) return scheduler.fibers[++running.thread];
  scheduler.block.count_warp_requests();
  if (stop.instruction == at_barrier || stop.instruction == at_end) return host;
  stop.instruction();  // which may throw, on this lane's stack
  running.thread -= lane;
  return scheduler.fibers[running.thread];
}

// An exception cannot leave a fiber's stack, so the host throws it again. The block's other fibers are
// dropped.
void run_thread() {
  try {
    scheduler.kernel->body();
    scheduler.block.end_thread(running.thread);
    converge<void>(at_end, {});  // from which no thread returns
  } catch (...) {
    failure = std::current_exception();
  }
  scheduler.fibers[running.thread].switch_to(host, SwitchValue{});
}

void run_block(const Launch& launch, std::mt19937_64& random) {
  Block& block = scheduler.block;
  block.start(launch, running.block, settings.recorder);
  running.shared_memory = block.shared_memory();
  for (int thread = 0; thread < launch.threads; ++thread)
    scheduler.fibers[thread].restart(run_thread, thread);
  const int lanes = launch.architecture.vendor.lanes;
  std::vector<int> warps(launch.threads / lanes);
  std::iota(warps.begin(), warps.end(), 0);
  while (true) {
    std::shuffle(warps.begin(), warps.end(), random);
    Stop first;
    for (const int warp : warps) {
      running.thread = warp * lanes;
      host.switch_to(scheduler.fibers[running.thread], SwitchValue{});
      if (failure) std::rethrow_exception(std::exchange(failure, nullptr));
      if (warp == warps[0]) first = scheduler.warp_stop;
      if (!same(scheduler.warp_stop, first)) {
        block.fail(fmt::format("divergent barrier: warp {} {}, but warp {} {}", warp,
                               describe(scheduler.warp_stop), warps[0], describe(first)));
      }
    }
    if (first.instruction == at_end) return;
    block.pass_barrier();
  }
}

}  // namespace

Scheduler scheduler;

void launch(const Kernel& kernel) {
  const Architecture& architecture =
      settings.architecture != nullptr ? *settings.architecture : kernel.architecture;
  const Launch launch{kernel.name, architecture, kernel.grid, kernel.threads, kernel.shared_bytes, name_site};
  check_limits(launch);
  const Vendor& vendor = architecture.vendor;
  if (kernel.threads % vendor.lanes != 0) {
    throw gpu::Error(fmt::format("kernel {}: {} threads are not whole warps of {}", kernel.name,
                                 kernel.threads, vendor.lanes));
  }

  static std::mutex one_at_a_time;
  const std::lock_guard lock(one_at_a_time);
  scheduler.kernel = &kernel;
  scheduler.matrix_unit = architecture.matrix_unit;
  scheduler.last_lane = vendor.lanes - 1;
  scheduler.whole_warp = whole_warp(vendor);

  const auto [x, y, z] = kernel.grid;
  std::mt19937_64 random(settings.seed);
  std::vector<int64_t> blocks(x * y * z);
  std::iota(blocks.begin(), blocks.end(), 0);
  std::shuffle(blocks.begin(), blocks.end(), random);
  for (const int64_t block : blocks) {
    running.block = {static_cast<int>(block % x), static_cast<int>(block / x % y),
                     static_cast<int>(block / x / y)};
    run_block(launch, random);
  }
}

// Their bodies differ, so that no linker gives them one address.
void at_barrier() { throw gpu::Error("a barrier is no instruction"); }
void at_end() { throw gpu::Error("a thread's end is no instruction"); }

template <class Result>
[[gnu::noinline]] Result converge_slowly(Instruction instruction, Location location) {
  Fiber& self = scheduler.fibers[running.thread];
  Fiber& next = arrive({instruction, location});
  return self.switch_to<Result>(next, scheduler.results[running_lane()]);
}

template int converge_slowly(Instruction, Location);
template uint32_t converge_slowly(Instruction, Location);
template uint64_t converge_slowly(Instruction, Location);
template Fragment converge_slowly(Instruction, Location);

void barrier(Location location) { converge<void>(at_barrier, location); }

}  // namespace attncheck::emulator::source
