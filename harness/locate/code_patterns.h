// Statements that a failure points to, found by reading the code that ran.
#pragma once

#include <vector>

#include "core/kernel_code.h"

namespace attncheck {

// Those that an access's address and guard are computed from, the nearest first. It follows registers by
// their names, and not through memory.
std::vector<int32_t> address_slice(const KernelCoverage& kernel, const CodeSpot& access);

// Those that round fp32 to a shorter format. The ones that cut toward zero come first.
std::vector<int32_t> short_roundings(const KernelCoverage& kernel);

}  // namespace attncheck
