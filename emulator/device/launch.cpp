#include "emulator/device/launch.h"

#include <fmt/core.h>

#include "core/device_error.h"

namespace attncheck::emulator {

void check_limits(const Launch& launch) {
  constexpr int64_t kMostBlocksYZ = 65535;
  const Architecture& architecture = launch.architecture;
  const auto expect_within = [&](const char* what, int64_t asked, int64_t least, int64_t most) {
    if (asked >= least && asked <= most) return;
    throw gpu::Error(fmt::format("kernel {}: launch past the limits: {} {}, and {} allows {} to {}",
                                 launch.kernel, asked, what, architecture.name, least, most));
  };
  expect_within("threads a block", launch.threads, 1, kMostThreads);
  expect_within("bytes of shared memory", launch.shared_bytes, 0, architecture.shared_bytes);
  // HIP counts a grid's width in threads.
  expect_within("blocks in x", launch.grid[0], 1,
                is_amd(architecture.vendor) ? UINT32_MAX / launch.threads : INT32_MAX);
  expect_within("blocks in y", launch.grid[1], 1, kMostBlocksYZ);
  expect_within("blocks in z", launch.grid[2], 1, kMostBlocksYZ);
}

}  // namespace attncheck::emulator
