// How far a kernel's sum of w (v - o) can be from 0: the terms of step 3 of docs/internals/verdict.md.
#pragma once

#include <cmath>

#include "reference/attention/row_weights.h"
#include "reference/attention/state.h"

namespace attncheck::reference {

// Rounding `times` in a row changes a number by at most this share.
inline double compounded(const Rounding& rounding, int64_t times) {
  return std::expm1(static_cast<double>(times) * std::log1p(rounding.relative));
}

// A 16-bit accumulator rounds when it adds a key, and again when a new maximum rescales it.
inline double value_accumulation(const Arithmetic& a, double keys) {
  return 2 * keys * a.value_accumulator.relative;
}

// The additions that err in proportion to the magnitudes, whatever the signs.
inline double unsigned_additions(double repeats) { return kExtraAdditions + repeats / 2; }

struct WeightedRow {
  const Head& head;
  const Arithmetic& a;
  const RowLogits& logits;
  const RowWeights& weights;
  const double* out;
  double lambda;
};

struct ChannelError {
  double numerator;
  ErrorSource largest;
  double lowest;  // of the values and 0
  double highest;
};

// For each of these channels of `out`, and then for the LSE.
std::vector<ChannelError> numerator_errors(const WeightedRow& row, std::span<const int64_t> channels);

}  // namespace attncheck::reference
