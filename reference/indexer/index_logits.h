// `index_logits`, and the error that a kernel's arithmetic may give it.
#pragma once

#include "core/indexer/index_logits.h"
#include "reference/indexer/hadamard.h"
#include "reference/indexer/query_noise.h"

namespace attncheck::reference {

// How far a kernel's own q and weights may lie from those given. The tensors are float64.
struct QueryError {
  Tensor q;        // [T,H,d]
  Tensor weights;  // [T,H]
  Tensor scales;   // [T,H]: the most that a head of q may be, as a multiple of the kernel's codes
  const QueryNoise* noise = nullptr;  // the same errors of q, sorted by how they add up
};

// [T,columns], with -inf outside a row's window. q and the weights may be of any real type.
Tensor index_logits(const IndexLogitsArgs& args);

// The bound is NaN outside a row's window.
Bounded index_logits(const IndexLogitsArgs& args, const Arithmetic& arithmetic,
                     const QueryError* error = nullptr);

}  // namespace attncheck::reference
