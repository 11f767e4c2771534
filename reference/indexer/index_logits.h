// `index_logits`, and the error that a kernel's arithmetic may give it.
#pragma once

#include "core/indexer/index_logits.h"
#include "reference/indexer/hadamard.h"

namespace attncheck::reference {

// How far a kernel's own q and weights may lie from those given. Both are float64.
struct QueryError {
  Tensor q;        // [T,H,d]
  Tensor weights;  // [T,H]
};

// [T,columns], with -inf outside a row's window. q and the weights may be of any real type.
Tensor index_logits(const IndexLogitsArgs& args);

// The bound is NaN outside a row's window.
Bounded index_logits(const IndexLogitsArgs& args, const Arithmetic& arithmetic,
                     const QueryError* error = nullptr);

}  // namespace attncheck::reference
