// How well a model reproduces a kernel's error, and how unlikely it is to do so by chance.
// docs/internals/diagnosis.md explains the measure.
#pragma once

#include <span>
#include <vector>

#include "harness/diagnose/rounder.h"

namespace attncheck {

using Numbers = std::vector<double>;
using ModelledRows = std::vector<Numbers>;  // one for each observed row, before the output's own rounding

// A row of the output that failed.
struct ObservedRow {
  Numbers actual;
  Rounder stored;    // to the output's type
  double size = 1;   // of a typical number, so that all rows weigh alike
  double noise = 0;  // that fp32 adds to any number

  // The sum of the squared distances from `model` to the numbers that round to the kernel's.
  double misfit(std::span<const double> model) const;

  // The same relative to `size`, and infinite in place of NaN.
  double relative_misfit(std::span<const double> model) const;
};

// Whether `with` leaves little of the error that `without` leaves. The first row is the worst.
bool explains(std::span<const ObservedRow> rows, const ModelledRows& with, const ModelledRows& without);

// By how many bits `with` predicts the row better than any multiple of `without` does. The difference between
// the two models depends on `freedom` independent roundings.
double bits_gained(const ObservedRow& row, const Numbers& with, const Numbers& without,
                   double freedom = kInfinity);

}  // namespace attncheck
