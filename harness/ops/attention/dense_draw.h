// Draws the forms that dense tensors bring: equal lengths, top-left alignment, a bias, and masks for each
// head.
#pragma once

#include "harness/ops/attention/attention_spec.h"

namespace attncheck {

// Leaves the spec as it is unless the contract turns one of them on.
AttentionSpec with_dense_forms(AttentionSpec spec, Draw& d);

}  // namespace attncheck
