// The emulator: one fiber per GPU thread, one block at a time. Whatever hardware leaves undefined is an
// error here, thrown from launch() with the kernel's name.
//
// Every kernel includes this file, so it only declares: checks that were inlined would slow the build.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <source_location>

#include "optimized/gpu/runtime.h"

namespace attncheck::gpu::emulator {

using Site = std::source_location;

struct Vendor {
  const char* name;
  int lanes;
  int shared_bytes;  // the most that a block can have
  int sector_bytes;  // the unit in which global memory moves
  int multiprocessors;
};

// 99 KiB is the least among sm_80 and later (sm_86, sm_89).
inline constexpr Vendor kNvidia{"NVIDIA", 32, 99 * 1024, 32, 132};
inline constexpr Vendor kAmd{"AMD", 64, 64 * 1024, 64, 304};

struct Settings {
  uint64_t seed = 0;              // of the order in which blocks and warps run
  bool flush_subnormals = false;  // as gfx90a's matrix instructions do
  bool count = false;             // see counters.h
};

// Who is running now.
struct Position {
  int thread = 0;
  int block[3] = {};
};

inline Settings settings;
inline Position position;

struct Launch {
  const char* name;
  Vendor vendor;
  Grid grid;
  int threads;
  int shared_bytes;
  std::function<void()> body;
};

// Runs the kernel at once, unless a capture is under way.
void launch(const Launch& launch, void* stream);

// A copy of a buffer's name, for a graph that outlives the call that it captured.
const char* intern_name(const char* name);

// The rest is called from inside a kernel.

void barrier(Site site);

// Each of these waits for the whole warp to arrive at the same site. Fragments travel in the host's
// registers.
using Fragment = uint32_t __attribute__((vector_size(16)));
using Sums = float __attribute__((vector_size(16)));

uint32_t shuffle(uint32_t value, int source_lane, Site site);
int uniform(int value, Site site);
uint64_t ballot(bool vote, Site site);
template <bool kTransposed>
Fragment ldmatrix_x4(const void* row, Site site);
template <bool kBf16>
Sums mma_m16n8k16(Fragment a, uint64_t b, Sums c, Site site);
template <bool kBf16>
Sums mfma_16x16x16(uint64_t a, uint64_t b, Sums c, Site site);

enum class Access : uint8_t { read, write, atomic };

struct Buffer {
  const std::byte* data;
  int64_t bytes;
  const char* name;
};

alignas(128) inline std::byte shared_bytes[kNvidia.shared_bytes];

// Both return `address`.
void* check_global(const Buffer& buffer, const void* address, int bytes, Access access, Site site);
template <int kBytes, Access kAccess>
void* check_shared(const void* address, Site site);

// Stands for a read whose value has not been used yet, while settings.count is on.
using PendingLoad = uint32_t;
inline constexpr PendingLoad kNoTicket = 0;

PendingLoad check_fetch(const Buffer& buffer, const void* address, int bytes, Site site);
void count_arrival(PendingLoad ticket);

// 16 bytes, or zeros if not `valid`. They land when this thread waits for their group, and not before.
void start_copy(void* to, const Buffer& buffer, const void* from, bool valid, Site site);
void commit_copies();
void wait_copies(int pending_groups);

}  // namespace attncheck::gpu::emulator
