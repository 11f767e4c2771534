#pragma once

#include "core/attention/split_plan.h"
#include "harness/types/operation.h"

namespace attncheck {

// Passes any valid plan, with its balance as the note.
Verdict judge_plan(const SplitPlanArgs& args, const Tensor& work_indptr, const Tensor& work);

}  // namespace attncheck
