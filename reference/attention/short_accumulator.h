// What an accumulator with few bits is likely to lose: "An accumulator with few bits" in
// docs/internals/verdict.md.
#pragma once

#include <vector>

#include "reference/attention/running_sums.h"

namespace attncheck::reference {

struct AccumulatorErrors {
  Channels systematic;
  Channels squares;  // the squared limits of independent errors
};

// Of adding `terms` in their order, if each addition errs by at most `step`.
AccumulatorErrors addition_errors(const std::vector<Channels>& terms, const Channels& step,
                                  ValueBins& value_bins);

// The most that rescalings can lose, as a share of the sum. `unit` is the accumulator's relative rounding.
double lost_in_rescalings(const std::vector<Logit>& keys, double unit);

}  // namespace attncheck::reference
