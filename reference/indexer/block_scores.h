// `block_scores`, and the error that a kernel's arithmetic may give it.
#pragma once

#include "core/indexer/block_scores.h"
#include "reference/indexer/hadamard.h"

namespace attncheck::reference {

// [T,Hk,columns], with +inf in a forced column and -inf in one that is not valid.
Tensor block_scores(const BlockScoresArgs& args);

// The bound is NaN in both kinds of column. docs/internals/bounds/compressed.md derives it.
Bounded block_scores(const BlockScoresArgs& args, const Arithmetic& arithmetic);

}  // namespace attncheck::reference
