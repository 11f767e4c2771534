// The one softmax loop of the reference: float64, blocked and threaded. Its memory does not grow with Lk.
#pragma once

#include <functional>

#include "reference/attention/head.h"
#include "reference/product.h"

namespace attncheck::reference {

// Consecutive rows of one head. With weights p = exp(x - lse) and descaled values v:
struct SolvedRows {
  const Head* head = nullptr;
  int64_t first_row = 0;
  Matrix out;  // sum of p v
  Eigen::ArrayXd lse;
  Eigen::ArrayXd top;   // the largest logit, the sink included
  Eigen::ArrayXd keys;  // how many the row sees, without those that have a hiding bias

  // Only with Sums::for_bounds:
  Matrix magnitudes;              // sum of p |v|
  Matrix squares;                 // sum of (p v)^2
  Eigen::ArrayXd weight_squares;  // sum of p^2
};

enum class Sums : uint8_t { plain, for_bounds };

// Calls `take`, from several threads, until every row of the problem has been handed over.
void solve(const Problem& problem, Sums sums, const std::function<void(const SolvedRows&)>& take);

}  // namespace attncheck::reference
