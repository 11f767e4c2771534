// Limits on the trees that are drafted, built and committed, all above real use.
#pragma once

#include <cstdint>

namespace attncheck::limits {

inline constexpr int64_t kTreeNodes = 4096;
inline constexpr int64_t kTreeSteps = 4096;
inline constexpr int64_t kTreeBranches = 4096;

}  // namespace attncheck::limits
