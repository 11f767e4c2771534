// What a 16-bit accumulator is likely to lose of a sum: "A 16-bit accumulator" in docs/internals/verdict.md.
#pragma once

#include <vector>

#include "reference/attention/running_sums.h"

namespace attncheck::reference {

struct AccumulatorErrors {
  Channels systematic;
  Channels squares;  // the squared limits of independent errors
};

// `terms` are the weights times the values, in the order of `logits`. `range` is that of their running sum,
// and `unit` the accumulator's relative rounding.
AccumulatorErrors accumulator_errors(const RowLogits& logits, const std::vector<Channels>& terms,
                                     const Channels& range, double unit, ValueBins& value_bins);

}  // namespace attncheck::reference
