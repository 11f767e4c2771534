// Launches, blocks and barriers. A warp runs until it reaches a barrier or ends.
#include "optimized/gpu/emulator/machine.h"

#include <fmt/core.h>

#include <algorithm>
#include <filesystem>
#include <mutex>
#include <numeric>
#include <random>
#include <set>
#include <string_view>
#include <utility>
#include <vector>

#include "optimized/gpu/emulator/counters.h"
#include "optimized/gpu/emulator/memory.h"
#include "optimized/gpu/emulator/scheduler.h"

namespace attncheck::gpu::emulator {
namespace {

constexpr int64_t kMostBlocksYZ = 65535;

Fiber host;
std::string error;
bool error_is_invalid_access = false;

thread_local std::vector<Launch>* recording = nullptr;  // the stream of the capture that is under way

bool same(const Stop& a, const Stop& b) {
  return a.instruction == b.instruction && a.site.line() == b.site.line() &&
         a.site.column() == b.site.column() &&
         (a.site.file_name() == b.site.file_name() ||
          std::string_view(a.site.file_name()) == b.site.file_name());
}

std::string describe(const Stop& stop) {
  if (stop.instruction == at_end) return "has ended";
  return fmt::format("is at the {} at {}", stop.instruction == at_barrier ? "barrier" : "warp instruction",
                     to_string(stop.site));
}

[[noreturn, gnu::cold, gnu::noinline]] void fail_divergence(Stop mine) {
  const Stop other = scheduler.warp_stop;
  const bool barrier = mine.instruction == at_barrier || other.instruction == at_barrier;
  std::string what =
      fmt::format("divergent {}: this thread {}, but thread {} {}", barrier ? "barrier" : "warp",
                  describe(mine), position.thread - running_lane(), describe(other));
  fail(std::move(what), {});
}

// Moves on to whoever runs next.
[[gnu::noinline]] Fiber& arrive(Stop stop) {
  const int lane = running_lane();
  if (lane == 0) {
    scheduler.warp_stop = stop;
  } else if (!same(stop, scheduler.warp_stop)) {
    fail_divergence(stop);
  }
  if (lane < scheduler.last_lane) return scheduler.fibers[++position.thread];
  if (settings.count) count_warp_requests();
  if (stop.instruction == at_barrier || stop.instruction == at_end) return host;
  stop.instruction();  // which may fail, on this lane's stack
  position.thread -= lane;
  return scheduler.fibers[position.thread];
}

[[noreturn, gnu::cold, gnu::noinline]] void fail_unfinished_copy() {
  fail("missing wait: the thread ends with an async copy in flight", {});
}

void run_thread() {
  scheduler.launch->body();
  if (has_copies_in_flight()) fail_unfinished_copy();
  converge<void>(at_end, {});
}

std::string whereabouts() {
  return fmt::format("kernel {}, block ({},{},{})", scheduler.launch->name, position.block[0],
                     position.block[1], position.block[2]);
}

void run_block(const Launch& launch, std::mt19937_64& random) {
  reset_shared_memory(launch.shared_bytes, launch.threads);
  if (settings.count) start_counting_block();
  for (int thread = 0; thread < launch.threads; ++thread)
    scheduler.fibers[thread].restart(run_thread, thread);
  std::vector<int> warps(launch.threads / launch.vendor.lanes);
  std::iota(warps.begin(), warps.end(), 0);
  while (true) {
    std::shuffle(warps.begin(), warps.end(), random);
    Stop first;
    for (const int warp : warps) {
      position.thread = warp * launch.vendor.lanes;
      host.switch_to(scheduler.fibers[position.thread], {});
      if (!error.empty() && error_is_invalid_access) throw InvalidAccess(std::exchange(error, {}));
      if (!error.empty()) throw Error(std::exchange(error, {}));
      if (warp == warps[0]) first = scheduler.warp_stop;
      if (!same(scheduler.warp_stop, first)) {
        throw Error(fmt::format("{}: divergent barrier: warp {} {}, but warp {} {}", whereabouts(), warp,
                                describe(scheduler.warp_stop), warps[0], describe(first)));
      }
    }
    if (first.instruction == at_end) return;
    pass_barrier();
  }
}

void check_limits(const Launch& launch) {
  const auto expect_within = [&](const char* what, int64_t asked, int64_t least, int64_t most) {
    if (asked >= least && asked <= most) return;
    throw Error(fmt::format("kernel {}: launch past the limits: {} {}, and {} allows {} to {}", launch.name,
                            asked, what, launch.vendor.name, least, most));
  };
  expect_within("threads a block", launch.threads, 1, kMostThreads);
  expect_within("bytes of shared memory", launch.shared_bytes, 0, launch.vendor.shared_bytes);
  // HIP counts a grid's width in threads.
  expect_within("blocks in x", launch.grid.x, 1,
                launch.vendor.lanes == kAmd.lanes ? UINT32_MAX / launch.threads : INT32_MAX);
  expect_within("blocks in y", launch.grid.y, 1, kMostBlocksYZ);
  expect_within("blocks in z", launch.grid.z, 1, kMostBlocksYZ);
  if (launch.threads % launch.vendor.lanes != 0) {
    throw Error(fmt::format("kernel {}: {} threads are not whole warps of {}", launch.name, launch.threads,
                            launch.vendor.lanes));
  }
}

}  // namespace

Scheduler scheduler;

void launch(const Launch& launch, void* stream) {
  check_limits(launch);
  if (recording != nullptr) {
    if (stream != recording)
      throw Error(fmt::format("kernel {}: launched past the stream that is being captured", launch.name));
    recording->push_back(launch);
    return;
  }
  static std::mutex one_at_a_time;
  const std::lock_guard lock(one_at_a_time);
  scheduler.launch = &launch;
  scheduler.last_lane = launch.vendor.lanes - 1;

  std::mt19937_64 random(settings.seed);
  std::vector<int64_t> blocks(launch.grid.x * launch.grid.y * launch.grid.z);
  std::iota(blocks.begin(), blocks.end(), 0);
  std::shuffle(blocks.begin(), blocks.end(), random);
  for (const int64_t block : blocks) {
    position.block[0] = static_cast<int>(block % launch.grid.x);
    position.block[1] = static_cast<int>(block / launch.grid.x % launch.grid.y);
    position.block[2] = static_cast<int>(block / launch.grid.x / launch.grid.y);
    run_block(launch, random);
  }
}

const char* intern_name(const char* name) {
  static std::mutex guard;
  static std::set<std::string, std::less<>> names;
  const std::lock_guard lock(guard);
  const auto known = names.find(name);
  return (known == names.end() ? names.emplace(name).first : known)->c_str();
}

std::string to_string(Site site) {
  return fmt::format("{}:{}", std::filesystem::path(site.file_name()).filename().string(), site.line());
}

// The fiber is never resumed, so `what` is released here: nothing would unwind its frame.
void fail(std::string&& what, Site site, bool invalid_access) {
  error_is_invalid_access = invalid_access;
  error = fmt::format("{}, thread {}{}: {}", whereabouts(), position.thread,
                      site.line() == 0 ? "" : " at " + to_string(site), what);
  std::string().swap(what);
  scheduler.fibers[position.thread].switch_to(host, {});
  std::abort();
}

void at_barrier() { fail("a barrier is no instruction", {}); }
void at_end() { fail("a thread's end is no instruction", {}); }

template <class Result>
[[gnu::noinline]] Result converge_slowly(Instruction instruction, Site site) {
  Fiber& self = scheduler.fibers[position.thread];
  Fiber& next = arrive({instruction, site});
  return self.switch_to<Result>(next, scheduler.results[running_lane()]);
}

template int converge_slowly(Instruction, Site);
template uint32_t converge_slowly(Instruction, Site);
template uint64_t converge_slowly(Instruction, Site);
template Fragment converge_slowly(Instruction, Site);
template Sums converge_slowly(Instruction, Site);

void barrier(Site site) { converge<void>(at_barrier, site); }

}  // namespace attncheck::gpu::emulator

namespace attncheck::gpu {

Graph capture(const std::function<void(void* stream)>& launches) {
  std::vector<emulator::Launch> recorded;
  emulator::recording = &recorded;
  try {
    launches(&recorded);
  } catch (...) {
    emulator::recording = nullptr;
    throw;
  }
  emulator::recording = nullptr;
  return [recorded] {
    for (const emulator::Launch& launch : recorded) emulator::launch(launch, nullptr);
  };
}

}  // namespace attncheck::gpu
