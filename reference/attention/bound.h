// The error bound of one attention row. docs/internals/verdict.md derives it, under the same names.
#pragma once

#include "reference/attention/softmax.h"
#include "reference/attention/state.h"

namespace attncheck::reference {

class ErrorModel {
 public:
  // `elements` counts everything judged in the case: they share one false-alarm budget.
  ErrorModel(const Arithmetic& arithmetic, int64_t elements);

  RowBound bound(const Head& head, int64_t row, const double* out, double lse) const;

  // At most bound(), from sums that came with the reference.
  RowBound least(const SolvedRows& solved, int64_t r) const;

  // The error of a sum of products in the matrix unit, relative to the sum of their magnitudes.
  double gamma(double terms) const;

 private:
  struct Logit {
    int64_t key;  // -1 for the sink
    double x;
    double delta;  // the most that a kernel's x can be off by
  };

  std::vector<Logit> logits(const Head& head, int64_t row) const;
  double narrow_error(double terms) const;
  Eigen::ArrayXd weight_rounding(const Eigen::ArrayXd& sum, const Eigen::ArrayXd& squares) const;
  double partial_rounding() const;

  Arithmetic arithmetic_;
  double lambda_;
};

}  // namespace attncheck::reference
