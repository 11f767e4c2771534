// What all the blocks of one launch have in common.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>

#include "emulator/device/access.h"
#include "emulator/device/architecture.h"

namespace attncheck::emulator {

struct Launch {
  const char* kernel;  // its name, which must last until its counts are taken
  Architecture architecture;
  std::array<int64_t, 3> grid;
  int threads;  // in a block
  int shared_bytes;
  std::function<std::string(Site)> name_site;  // for messages and counts: "flash.h:76", say
};

// Throws gpu::Error if the architecture would refuse the launch.
void check_limits(const Launch& launch);

}  // namespace attncheck::emulator
