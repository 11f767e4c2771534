// What one request of a warp costs the memory system.
#pragma once

#include <cstdint>

#include "emulator/device/access.h"
#include "emulator/device/architecture.h"
#include "emulator/device/registers.h"

namespace attncheck::emulator {

// One access from each of `size` lanes. The accesses are aligned, and of one size.
struct Request {
  int size = 0;
  Lanes<uint8_t> lanes;
  Lanes<uint64_t> addresses;  // in shared memory, offsets
};

// Passes over the banks of shared memory, beyond the least that the request needs.
int64_t bank_conflicts(const Request& request, int bytes, Access access, const Vendor& vendor);

// Sectors of global memory that the request touches. Its addresses are overwritten.
int64_t sectors(Request& request, const Vendor& vendor);

}  // namespace attncheck::emulator
