#include "reference/speculative/slack.h"

#include <algorithm>
#include <numeric>

namespace attncheck::reference {

// An addition errs by at most kEps times the total, and by no more than its smaller operand. So a weight
// costs the lesser of the two; sums of the small ones grow by their own rounding, which the factor covers.
double summation_error(const std::vector<double>& weights) {
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  double error = 0;
  double terms = 0;
  for (const double weight : weights) {
    error += error_of_adding(weight, total);
    terms += weight > 0 ? 1 : 0;
  }
  return growth_of_errors(terms) * error;
}

// Two sums, and eight roundings for the weights themselves, a normalization, the product with the coin, and a
// running sum recovered by subtraction.
double draw_slack(const WeightedSampler& lottery) {
  return 2 * summation_error(lottery.weights()) + 8 * kEps * lottery.total() + kTiniest;
}

// The additions so far, and four roundings: the threshold, its reciprocal, the product, and one to spare for
// second-order terms. Each probability may also be flushed, and so may the coin.
double boundary_slack(const VerifySamplingArgs& args, const TreeRule& rule, int64_t place) {
  const auto additions = static_cast<double>(place);
  return (additions + 4) * kEps * (1 + additions * kEps) * rule.children[place].boundary +
         (additions + 1) * kTiniest / std::max(args.threshold_acc, 1e-9) + kTiniest;
}

}  // namespace attncheck::reference
