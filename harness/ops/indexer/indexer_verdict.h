// The verdict on the whole indexer. Each value along the chain is known as an interval. One that the kernel
// gives is held to its interval, and then stands in its place, exactly, for the stages after it.
#pragma once

#include "core/indexer/indexer.h"
#include "harness/types/contract.h"
#include "harness/types/verdict.h"

namespace attncheck {

Verdict judge_indexer(const IndexerArgs& args, const Contract& contract, const Tensors& actual);

}  // namespace attncheck
