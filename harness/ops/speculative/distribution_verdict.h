// The verdict on a kernel that draws its own coins: a test of many trials against the exact law.
#pragma once

#include "core/speculative/sampling.h"
#include "harness/types/verdict.h"

namespace attncheck {

// In a pass, `typical_bound` is the smallest bias that would have been seen.
Verdict judge_tree_distribution(const VerifySamplingArgs& args, const Tensors& actual);
Verdict judge_chain_distribution(const VerifyChainArgs& args, const Tensors& actual);

}  // namespace attncheck
