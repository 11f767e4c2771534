// How far a kernel's logits can be from the exact ones. Step 1 of docs/internals/verdict.md derives it.
#pragma once

#include <Eigen/Core>
#include <vector>

#include "reference/arithmetic.h"
#include "reference/attention/head.h"

namespace attncheck::reference {

// Scaling, descales, a change of base, subtracting the maximum and storing a partial LSE: eight roundings.
inline constexpr double kScalarSteps = 8 * kEps;

// The error of a logit has four parts, which differ in what they share with the other keys' errors.
struct Logit {
  int64_t key;  // -1 for the sink
  double x;
  double arithmetic = 0;  // sums, scalar steps, tanh and exp, which vary with the logit or at random
  double query = 0;       // the rounding of q, which all keys see
  double operand = 0;     // the rounding of this key
  double underflow = 0;   // of which nothing is assumed

  double operand_norm = 0;  // `operand`, with the channels' errors added in quadrature
  double scaling = 0;       // the part of `query` and `operand` that could act as a change of scale
  double slope = 0;         // of x, against scale * q.k
  double slope_error = 0;   // how far that may move within the logit's error
  int64_t pass = 0;
  double value_unit = 1;  // the head's

  double delta() const { return arithmetic + query + operand + underflow; }
};

struct RowLogits {
  std::vector<Logit> keys;      // the sink, then the visible keys, pass by pass
  Eigen::ArrayXd query_errors;  // [D], of scale * q
  int64_t extent = 0;           // from the first key that may be visible to the last
  bool scales_weights = false;  // the head's
  double top = 0;               // the largest logit
  double run_error = 0;         // the part of `arithmetic` that a tile's or a split's keys can share
  int64_t weightless = 0;  // keys that are left out, since their bias gives them a weight of 0 in any kernel
};

RowLogits logits_with_errors(const Head& head, int64_t row, const Arithmetic& arithmetic);

}  // namespace attncheck::reference
