// Some channels of the values that one row sees, in the order of its logits' keys.
#pragma once

#include <span>

#include "reference/attention/logit_errors.h"
#include "reference/product.h"

namespace attncheck::reference {

// The LSE is judged as one more channel, with v = 1 and o = 0.
inline constexpr int64_t kLseChannel = -1;

// Each matrix has a column for each of the channels. The values are descaled, and the sink's are 0.
struct RowValues {
  RowValues(const Head& head, const RowLogits& logits, std::span<const int64_t> channels);

  Matrix values;
  Matrix errors;  // only if the head is inexact
  Matrix drifts;  // likewise
};

// [D, channels]: the sum over the keys of k times a row of `factors`.
Matrix keys_times(const Head& head, const RowLogits& logits, const Matrix& factors);

}  // namespace attncheck::reference
