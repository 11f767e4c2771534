// The error bound of one attention row. docs/internals/verdict.md derives it, under the same names.
#pragma once

#include "reference/attention/logit_errors.h"
#include "reference/attention/softmax.h"
#include "reference/attention/state.h"

namespace attncheck::reference {

class ErrorModel {
 public:
  // `elements` counts everything judged in the case: they share one false-alarm budget.
  ErrorModel(const Arithmetic& arithmetic, int64_t elements);

  // Of the LSE, and of these channels of `out`.
  RowBound bound(const Head& head, int64_t row, const double* out, double lse,
                 std::span<const int64_t> channels) const;

  // Sets row `row` of `allowance` to at most bound(), from sums that came with the reference.
  void least(const SolvedRows& solved, int64_t r, const State& allowance, int64_t row) const;

 private:
  RowBound bound_in_order(const Head& head, const RowLogits& logits, const double* out, double lse,
                          std::span<const int64_t> channels) const;

  Arithmetic arithmetic_;
  double lambda_;
};

}  // namespace attncheck::reference
