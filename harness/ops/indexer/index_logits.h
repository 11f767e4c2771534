#pragma once

#include "core/indexer/index_logits.h"
#include "harness/types/operation.h"

namespace attncheck {

// The fields of a contract that the logits' bound uses.
inline const Names kLogitsFields{"partials", "truncated", "accumulator_bits", "accumulator_span",
                                 "flushes_subnormals"};

// What a contract means by the input's type. MXFP4's numbers are exact in bf16.
inline DType number_type(const IndexLogitsArgs& a) { return a.is_mxfp4() ? DType::bf16 : a.q.dtype; }

// A copy with 0 outside each row's window.
Tensor inside_windows(const Tensor& logits, const std::vector<KeyWindow>& windows);

}  // namespace attncheck
