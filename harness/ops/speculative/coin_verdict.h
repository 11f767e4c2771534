// The verdict by decision: each step of the kernel's own path must be what the rule gives for its coin, or
// lie within rounding of that. A pass's share is how much of that rounding it needed.
#pragma once

#include "core/speculative/sampling.h"
#include "harness/types/verdict.h"

namespace attncheck {

Verdict judge_tree_decisions(const VerifySamplingArgs& args, const Tensors& actual);

}  // namespace attncheck
