#include "reference/attention/row_values.h"

#include <algorithm>
#include <cmath>

namespace attncheck::reference {

RowValues::RowValues(const Head& head, const RowLogits& logits, std::span<const int64_t> channels) {
  constexpr int64_t kAhead = 4;  // one head's values lie too far apart for the processor to foresee
  const int64_t count = std::ssize(logits.keys);
  std::vector<double> stored(head.head_dim_v);
  const auto gather = [&](void (Head::*read)(int64_t, double*) const, double scale, double of_lse) {
    Matrix gathered(count, std::ssize(channels));
    for (int64_t i = 0; i < count; ++i) {
      if (i + kAhead < count) head.prefetch_value(logits.keys[i + kAhead].key);
      const int64_t key = logits.keys[i].key;
      if (key < 0) std::ranges::fill(stored, 0);
      if (key >= 0) (head.*read)(key, stored.data());
      for (int64_t c = 0; c < std::ssize(channels); ++c)
        gathered(i, c) = channels[c] == kLseChannel ? of_lse : scale * stored[channels[c]];
    }
    return gathered;
  };
  values = gather(&Head::value, head.value_scale, 1);
  if (!head.inexact) return;
  errors = gather(&Head::value_error, std::abs(head.value_scale), 0);
  drifts = gather(&Head::value_drift, head.value_scale, 0);
}

Matrix keys_times(const Head& head, const RowLogits& logits, const Matrix& factors) {
  constexpr int64_t kBlock = 64;
  Matrix sum = Matrix::Zero(head.head_dim, factors.cols());
  Matrix keys(kBlock, head.head_dim);
  for (int64_t first = 0; first < factors.rows(); first += kBlock) {
    const int64_t count = std::min(kBlock, factors.rows() - first);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t key = logits.keys[first + i].key;
      if (key < 0) keys.row(i).setZero();
      if (key >= 0) head.key(key, keys.row(i).data());
    }
    add_product(sum, keys.topRows(count).transpose(), factors.middleRows(first, count));
  }
  return sum;
}

}  // namespace attncheck::reference
