#pragma once

#include "core/speculative/target_probs.h"
#include "harness/types/verdict.h"

namespace attncheck {

// The cuts are judged as choices, and the probabilities against the tokens that the kernel kept.
// `exp_error` is the relative error of its exponential.
Verdict judge_probs(const TargetProbsArgs& args, const Tensor& actual, double exp_error);

// Whether the cuts leave fewer tokens in all than the nearest right choice has.
bool keeps_too_few(const TargetProbsArgs& args, const Tensor& actual, double exp_error);

}  // namespace attncheck
