// The worst-case bound on one row of logits. docs/internals/bounds/indexer.md derives it.
#pragma once

#include "reference/indexer/index_logits.h"
#include "reference/product.h"

namespace attncheck::reference {

// Some keys of one row.
struct KeyBlock {
  Matrix k;  // one row for each key
  Eigen::ArrayXd scales;

  KeyBlock(const IndexLogitsArgs& args, int64_t request, int64_t first, int64_t count);
};

// One token's part of a [T,H,d] tensor, with one column for each head; and of a [T,n] tensor.
Matrix heads_of(const KeyPages& q, int64_t token);
inline Matrix heads_of(const Tensor& q, int64_t token) { return heads_of(KeyPages{q, std::nullopt}, token); }
Eigen::VectorXd vector_of(const Tensor& tensor, int64_t token);

// What the kernel's own arithmetic does to one row of logits.
struct ScoringError {
  // A dot product x with terms t errs by of_terms * sum |t| + of_result * |x| + of_aligned * a, where a is
  // the largest term with a subnormal factor, as a matrix unit aligns it.
  double of_terms = 0;
  double of_result = 0;
  double of_aligned = 0;

  Eigen::ArrayXd least_normal;  // [H], in the units of q
  Eigen::VectorXd
      of_product;  // [H]: how far the weight of a head's ReLU may be off, the sum's errors included
  double underflow = 0;

  ScoringError(int64_t head_dim, const Eigen::VectorXd& weights, const Arithmetic& arithmetic,
               const QueryError* error, int64_t token);

  Eigen::ArrayXd scaled(const KeyBlock& keys, const Eigen::ArrayXd& sum) const {
    return keys.scales.abs() * sum + keys.scales.abs().max(1.0) * underflow;
  }
};

struct LogitsForm {
  bool mxfp4 = false;
  bool narrow = false;  // the logits are bf16
};

class WorstCaseBound {
 public:
  WorstCaseBound(const Matrix& q, const Eigen::VectorXd& weights, const Arithmetic& arithmetic,
                 const QueryError* error, int64_t token, LogitsForm form);

  // `dots` has a row for each key and a column for each head.
  Eigen::ArrayXd operator()(const KeyBlock& keys, const Matrix& dots) const;

 private:
  const Arithmetic& arithmetic_;
  double flush_below_;
  ScoringError scoring_;
  Eigen::ArrayXd weight_size_;
  Matrix q_size_;
  Matrix q_error_;
  Eigen::ArrayXd with_small_q_;  // [H]: the error of alignment, per unit of a key's largest number
  Eigen::ArrayXd with_small_k_;  // [H]: and if the subnormal factor is the key's
  Matrix with_blocks_;  // [d/32,H]: for MXFP4 instead, per unit of the largest number in a key's block
};

}  // namespace attncheck::reference
