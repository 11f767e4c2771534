// The emulator: one fiber per GPU thread, one block at a time. Whatever hardware leaves undefined is an
// error here, thrown from launch() with the kernel's name.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <source_location>
#include <span>
#include <string>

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
const char* lasting(const char* name);

// The rest is called from inside a kernel.

[[noreturn]] void fail(std::string&& what, Site site);
std::string to_string(Site site);

void barrier(Site site);

// Waits for the whole warp to arrive here, then runs `instruction` once on all of the lanes' registers.
using Instruction = void (*)(std::span<void* const> registers);
void converge(Instruction instruction, void* registers, Site site);

enum class Access : uint8_t { read, write, atomic };

struct Buffer {
  const std::byte* data;
  int64_t bytes;
  const char* name;
};

void check_global(const Buffer& buffer, const void* address, int bytes, Access access, Site site);

template <int kBytes, Access kAccess>
void check_shared(const void* address, Site site);

std::byte* shared_base();

// 16 bytes, or zeros if `from` is null. They land when this thread waits for their group, and not before.
void start_copy(void* to, const void* from, Site site);
void commit_copies();
void wait_copies(int pending_groups);

}  // namespace attncheck::gpu::emulator
