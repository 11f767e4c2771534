// The spec that a run has at an index.
#pragma once

#include "harness/generate/case_source.h"

namespace attncheck {

// To draw one of these cases takes a plan of all before it. Later ones are drawn without a plan.
inline constexpr int64_t kPlannedCases = 1000;

AnySpec planned_case(const CaseSource& source, int64_t index);

}  // namespace attncheck
