// Runs one kernel of a module to its end, on the calling thread. Global addresses are the host's own.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <span>
#include <string>
#include <vector>

#include "emulator/device/allocations.h"
#include "emulator/device/architecture.h"
#include "emulator/device/counters.h"
#include "emulator/ptx/errors.h"
#include "emulator/ptx/module.h"

namespace attncheck::emulator::ptx {

namespace tracing {
class CallTrace;
}

struct LaunchOptions {
  Architecture architecture = kSm80;
  std::array<int64_t, 3> grid{1, 1, 1};
  std::array<int, 3> block{1, 1, 1};
  int dynamic_shared_bytes = 0;
  std::span<const std::byte> parameters;  // laid out as Kernel::parameters says
  const Allocations* tensors = nullptr;   // all the global memory that the kernel may touch
  uint64_t seed = 0;                      // of the order in which blocks and warps run
  int64_t step_budget = std::numeric_limits<int64_t>::max();  // in warp-instructions
  bool cooperative = false;                         // the kernel may use a barrier of the whole grid
  bool count = false;                               // fills LaunchResult::counters, at some cost in speed
  std::span<const CodeEdit> edits;                  // of this kernel and others
  std::vector<KernelCoverage>* coverage = nullptr;  // is added to, even if the launch throws
  tracing::CallTrace* trace = nullptr;              // likewise. The launches of one call share it

  // Memory that is not judged, into which a kernel may copy unwritten bytes. Without this, there is none.
  std::function<bool(const void* address)> is_scratch;
};

struct LaunchResult {
  int64_t steps = 0;        // warp-instructions
  std::vector<Race> races;  // one for each pair of call chains. A race does not stop the launch
  Counters counters;        // by source line
  std::string printed;      // by printf
};

// `kernel` is one of the module's. Throws Fault, CannotRun or LaunchRefused.
LaunchResult launch(const Module& module, const Kernel& kernel, const LaunchOptions& options);

}  // namespace attncheck::emulator::ptx
