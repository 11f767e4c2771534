// A sum of products in an accumulator that is narrower than fp32.
#pragma once

#include <span>
#include <vector>

#include "harness/diagnose/rounder.h"

namespace attncheck {

struct Accumulator {
  Rounder rounder;
  int64_t block = 1;    // products that are added between two roundings
  bool aligns = false;  // as in a matrix unit: each term first loses what lies below the largest's last bit

  // Adds one block: weights[i] times row i, for each of the sums. The rows lie one after another.
  void add(std::span<double> sums, std::span<const double> weights, const float* rows) const;

  // In whole blocks.
  double dot(std::span<const double> a, const float* b) const;

  bool operator==(const Accumulator&) const = default;
};

// The accumulator of FP8 matrix instructions on Ada and Hopper.
inline constexpr int64_t kFp8AccumulatorBits = 14;
inline constexpr Rounder kFp8AccumulatorRounder{0x1p-13, 0, true};

// Product by product, and as Ada and Hopper add.
inline std::vector<Accumulator> matrix_units(const Rounder& rounder) {
  return {{rounder, 1, false}, {rounder, 16, true}, {rounder, 32, true}};
}

}  // namespace attncheck
