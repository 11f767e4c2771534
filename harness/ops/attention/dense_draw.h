// Draws the forms that dense tensors bring: equal lengths, top-left alignment, a bias, masks for each
// head, and masks with a row stride.
#pragma once

#include "harness/ops/attention/attention_spec.h"

namespace attncheck {

// Each leaves the spec as it is unless the contract turns one of its forms on.
AttentionSpec with_dense_forms(AttentionSpec spec, Draw& d);
AttentionSpec with_mask_stride(AttentionSpec spec, Draw& d);

}  // namespace attncheck
