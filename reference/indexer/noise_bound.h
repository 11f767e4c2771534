// The statistical bound on one row of logits, for a q that the kernel rounded but did not write out.
// docs/internals/bounds/indexer.md derives it.
#pragma once

#include "reference/indexer/logit_bound.h"

namespace attncheck::reference {

// It needs more products than the logits themselves, so it works in fp32. To stay in that range, it divides
// each head and each key by its size, and the weights by their largest.
class NoiseBound {
 public:
  // `error` must have its noise. `logits` is how many the case has, each of which may raise a false alarm.
  NoiseBound(const Matrix& q, const Eigen::VectorXd& weights, const Arithmetic& arithmetic,
             const QueryError& error, int64_t token, int64_t logits);

  Eigen::ArrayXd operator()(const KeyBlock& keys, const Matrix& dots) const;

 private:
  // The rotary pairs of each row of `rows`, as they were before the Hadamard transform.
  struct Pairs {
    Eigen::MatrixXf first;  // [rows,r/2]
    Eigen::MatrixXf second;

    Eigen::ArrayXXf sizes() const { return (first.array().square() + second.array().square()).sqrt(); }
  };
  Pairs pairs_of(Eigen::MatrixXf rows) const;

  const QueryNoise& noise_;
  ScoringError scoring_;
  float deviations_;  // that a sum of independent errors may reach
  float of_result_;   // the arithmetic's error, as a share of a dot product
  double unit_ = 0;   // what the weights are divided by

  // For each head.
  Eigen::ArrayXd inverse_size_;
  Eigen::ArrayXf weights_;
  Eigen::ArrayXf weight_error_;
  Eigen::ArrayXf error_per_norm_;  // in a dot product, per unit of the key's norm
  Eigen::ArrayXf fixed_error_;
  Eigen::MatrixXf term_errors_;  // [H,d], or empty: a narrow accumulator's, per unit of a key's number
  Eigen::MatrixXf variance_;     // [H,d]
  Pairs turned_;                 // [H,r/2], each pair times its `turn`
  Eigen::MatrixXf turn_sizes_;   // their sizes
};

}  // namespace attncheck::reference
