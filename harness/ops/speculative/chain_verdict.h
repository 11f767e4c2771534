// The verdict on a chain whose decisions can be checked one by one.
#pragma once

#include "core/speculative/sampling.h"
#include "harness/types/verdict.h"

namespace attncheck {

// The case must give its coins, unless no request draws.
Verdict judge_chain_decisions(const VerifyChainArgs& args, const Tensors& actual);

}  // namespace attncheck
