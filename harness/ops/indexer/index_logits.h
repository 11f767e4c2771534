#pragma once

#include "core/indexer/index_logits.h"
#include "harness/types/operation.h"

namespace attncheck {

// The fields of a contract that the logits' bound uses.
inline const Names kLogitsFields{"partials", "truncated", "accumulator_bits", "accumulator_span",
                                 "flushes_subnormals"};

// A copy with 0 outside each row's window.
Tensor inside_windows(const Tensor& logits, const std::vector<KeyWindow>& windows);

}  // namespace attncheck
