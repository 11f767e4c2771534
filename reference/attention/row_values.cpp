#include "reference/attention/row_values.h"

#include <algorithm>
#include <cmath>

namespace attncheck::reference {
namespace {

constexpr int64_t kKeysAtOnce = 32;  // keys read at a time

// Calls take(i, run) for each run of consecutive keys, whose first is key i of `logits`. The sink is left
// out.
template <class Take>
void for_runs(const RowLogits& logits, Take take) {
  const int64_t count = std::ssize(logits.keys);
  for (int64_t i = logits.keys[0].key < 0 ? 1 : 0; i < count;) {
    const int64_t first = i++;
    while (i < std::min(count, first + kKeysAtOnce) && logits.keys[i].key == logits.keys[i - 1].key + 1) ++i;
    take(first, KeyRange{logits.keys[first].key, logits.keys[i - 1].key + 1});
  }
}

}  // namespace

RowValues::RowValues(const Head& head, const RowLogits& logits, std::span<const int64_t> channels) {
  Matrix stored(kKeysAtOnce, head.head_dim_v);
  const auto gather = [&](const auto& read, double scale, double of_lse) {
    Matrix gathered(logits.keys.size(), channels.size());
    const auto pick = [&](int64_t i, int64_t from) {
      for (int64_t c = 0; c < std::ssize(channels); ++c)
        gathered(i, c) = channels[c] == kLseChannel ? of_lse : scale * stored(from, channels[c]);
    };
    stored.row(0).setZero();
    pick(0, 0);  // for the sink, if there is one
    for_runs(logits, [&](int64_t first, KeyRange run) {
      read(run);
      for (int64_t i = 0; i < run.end - run.begin; ++i) pick(first + i, i);
    });
    return gathered;
  };
  const auto one_by_one = [&](void (Head::*read)(int64_t, double*) const) {
    return [&, read](KeyRange run) {
      for (int64_t j = run.begin; j < run.end; ++j) (head.*read)(j, stored.row(j - run.begin).data());
    };
  };
  values = gather([&](KeyRange run) { head.values(run, stored.data()); }, head.value_scale, 1);
  if (!head.inexact) return;
  errors = gather(one_by_one(&Head::value_error), std::abs(head.value_scale), 0);
  drifts = gather(one_by_one(&Head::value_drift), head.value_scale, 0);
}

Matrix keys_times(const Head& head, const RowLogits& logits, const Matrix& factors) {
  Matrix sum = Matrix::Zero(head.head_dim, factors.cols());
  Matrix keys(kKeysAtOnce, head.head_dim);
  for_runs(logits, [&](int64_t first, KeyRange run) {
    const int64_t count = run.end - run.begin;
    head.keys(run, keys.data());
    add_product(sum, keys.topRows(count).transpose(), factors.middleRows(first, count));
  });
  return sum;
}

}  // namespace attncheck::reference
