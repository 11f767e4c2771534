// Whether a kernel's error grew beyond chance. docs/internals/baselines.md gives the rule's reasons.
#pragma once

#include <string>
#include <vector>

#include "harness/run/baseline_report.h"

namespace attncheck {

// One more rounding among three adds 22%. Another size of tile adds a few percent to the typical case.
inline constexpr double kLeastGrowth = 1.1;

// Why the gate fails, or empty.
std::string growth_failure(const std::vector<BaselineRecord>& cases);

}  // namespace attncheck
