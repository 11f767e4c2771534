// Runs a kernel's source on the host: a fiber for each GPU thread, and one block at a time. The checks are
// those of emulator/device, and of divergence. Their errors are thrown from launch().
//
// Every kernel includes this file, so it only declares: checks that were inlined would slow the build.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <source_location>

#include "emulator/device/access.h"
#include "emulator/device/architecture.h"
#include "emulator/device/registers.h"

namespace attncheck::emulator {
class Recorder;
}

namespace attncheck::emulator::source {

using Location = std::source_location;

struct Settings {
  uint64_t seed = 0;                           // of the order in which blocks and warps run
  const Architecture* architecture = nullptr;  // if set, it replaces each kernel's own, of the same vendor
  Recorder* recorder = nullptr;                // nothing is counted without one
};

// Who is running now. Kernel source takes no argument that could say so, and for that reason launches take
// turns.
struct Running {
  int thread = 0;
  std::array<int, 3> block{};
  std::byte* shared_memory = nullptr;
};

inline Settings settings;
inline Running running;

struct Kernel {
  const char* name;
  Architecture architecture;
  std::array<int64_t, 3> grid;
  int threads;
  int shared_bytes;
  std::function<void()> body;  // what each thread runs
};

// Returns when every block has run.
void launch(const Kernel& kernel);

// The rest is called from inside a kernel.

void barrier(Location location);

// Each of these waits for the whole warp to arrive at the same location. Fragments travel in the host's
// registers.
uint32_t shuffle(uint32_t value, int source_lane, Location location);
int uniform(int value, Location location);
uint64_t ballot(bool vote, Location location);
template <bool kTransposed>
Fragment ldmatrix_x4(const void* row, Location location);
template <bool kBf16>
Fragment mma_m16n8k16(Fragment a, uint64_t b, Fragment c, Location location);
template <bool kBf16>
Fragment mfma_16x16x16(uint64_t a, uint64_t b, Fragment c, Location location);

// These call the running Block's functions of the same names. The first two return `address`.
void* check_global(const Buffer& buffer, const void* address, int bytes, Access access, Location location);
template <int kBytes, Access kAccess>
void* check_shared(const void* address, Location location);
PendingLoad check_fetch(const Buffer& buffer, const void* address, int bytes, Location location);
void count_arrival(PendingLoad load);
void start_copy(void* to, const Buffer& buffer, const void* from, bool valid, Location location);
void commit_copies();
void wait_copies(int pending_groups);

}  // namespace attncheck::emulator::source
