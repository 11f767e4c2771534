// Searches for the scheme whose model comes nearest to a kernel's rows. A contract names the roundings, but
// not the tiles, their order or the splits, and the error depends on all of them.
#pragma once

#include "harness/ops/attention/hypotheses/rounded_row.h"
#include "harness/ops/attention/hypotheses/softmax_rows.h"

namespace attncheck {

using Schemes = std::vector<Scheme>;

// Each of the schemes, with each of the values in one field.
template <class Value, class Owner>
Schemes varied(const Schemes& schemes, Value Owner::* field,
               const std::vector<std::type_identity_t<Value>>& values) {
  Schemes all;
  for (const Scheme& scheme : schemes) {
    for (const auto& value : values) all.emplace_back(scheme).*field = value;
  }
  return all;
}

// Some rows of one request, the worst first, with what the kernel wrote in the output that is wrong there.
class SchemeSearch {
 public:
  explicit SchemeSearch(const SoftmaxRows& rows);

  // The same rows, after a call of the kernel with q = 0. Every weight is then 1, whatever the tiles, so only
  // the roundings of sums are left.
  std::optional<SchemeSearch> with_zero_query() const;

  bool is_empty() const { return rows_.empty(); }
  const Row& worst() const { return places_[0]; }

  // The first of those that come nearest.
  Scheme best_of(const Schemes& schemes);

  // `scheme` with the few sizes of split, out of all, at which its partials come nearest.
  Schemes likeliest_splits(const Scheme& scheme);

  // In bits, that the kernel computes as `with` does, and not as any of `rivals`. 0 unless it explains most
  // of what the first rival leaves. `by_key` says that they differ in a rounding for each key, not for each
  // element. The schemes tried since the last call are counted against it.
  double evidence(const Scheme& with, const Schemes& rivals, bool by_key);
  void forget_trials() { trials_ = 0; }

 private:
  SchemeSearch(const SoftmaxRows& rows, bool of_lse) : softmax_(rows), of_lse_(of_lse) {}

  void observe(const Row& place, RoundedRow row, const Tensors& actual);
  Numbers modelled(size_t i, const Scheme& scheme) const;
  ModelledRows modelled(const Scheme& scheme) const;
  size_t searched_rows() const;

  const SoftmaxRows& softmax_;
  bool of_lse_;
  std::vector<Row> places_;
  std::vector<RoundedRow> rows_;
  std::vector<ObservedRow> observed_;
  int64_t trials_ = 0;
};

}  // namespace attncheck
