// How far fp32 arithmetic can move the boundaries of a sampled rule; see
// docs/internals/bounds/speculative.md.
#pragma once

#include <algorithm>
#include <vector>

#include "reference/arithmetic.h"
#include "reference/speculative/sampling.h"

namespace attncheck::reference {

// What one weight adds to the error of an fp32 sum that comes to `total`, before the errors' own growth.
inline double error_of_adding(double weight, double total) {
  return std::min(weight, kEps * total) + std::min(weight, kTiniest);
}
inline double growth_of_errors(double terms) { return 1 + 4 * terms * kEps; }

// The most that fp32 additions in any order can change a sum of some of these weights, which are not
// negative.
double summation_error(const std::vector<double>& weights);

// The most that rounding can move a lottery's running sum against coin * total.
double draw_slack(const WeightedSampler& lottery);

// Likewise for the boundary of the child at `place` among those tried.
double boundary_slack(const VerifySamplingArgs& args, const TreeRule& rule, int64_t place);

}  // namespace attncheck::reference
