// The verdict on a kernel that draws its own coins: a test of many trials against the exact law.
#pragma once

#include "harness/ops/speculative/path_verdict.h"
#include "reference/speculative/emission_law.h"

namespace attncheck {

// The chance that a right kernel fails one call: 1e-6 for a run of a million.
inline constexpr double kDistributionFalseAlarms = 1e-12;

// `place` is what a node is called. In a pass, `typical_bound` is the smallest bias that would have been
// seen. A token that the target rules out fails at once, unless it is an accepted draft and
// `accepts_anything`.
Verdict judge_distribution(int64_t trials, int64_t steps, const PathReader& read, const reference::Law& law,
                           const char* place, bool accepts_anything = false);

}  // namespace attncheck
