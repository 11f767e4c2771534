// The statements that an access's address and guard are computed from.
#pragma once

#include <vector>

#include "core/kernel_code.h"

namespace attncheck {

// Those that ran, the nearest first. It follows registers by their names, and not through memory.
std::vector<int32_t> address_slice(const KernelCoverage& kernel, int32_t access);

}  // namespace attncheck
