// `hadamard`, and the error that a kernel's arithmetic may give it.
#pragma once

#include "core/indexer/hadamard.h"
#include "reference/arithmetic.h"
#include "reference/codes.h"

namespace attncheck::reference {

// Both are float64. The bound is on a kernel's value before its last rounding.
struct Bounded {
  Tensor value;
  Tensor bound;

  static Bounded zeros(const Shape& shape) {
    return {Tensor::zeros(DType::f64, shape), Tensor::zeros(DType::f64, shape)};
  }
};

// In place. H_2n = [H_n H_n; H_n -H_n] / sqrt(2), which has the entries (-1)^popcount(i AND j) / sqrt(2n).
inline void hadamard_row(std::span<double> x) {
  const size_t n = x.size();
  for (size_t half = 1; half < n; half *= 2) {
    for (size_t first = 0; first < n; first += 2 * half) {
      for (size_t i = first; i < first + half; ++i) {
        const double difference = x[i] - x[i + half];
        x[i] += x[i + half];
        x[i + half] = difference;
      }
    }
  }
  const double factor = 1 / std::sqrt(static_cast<double>(n));
  for (double& value : x) value *= factor;
}

// The fp32 error of an output, as a share of sum |x| / sqrt(n). The additions may come in any order and may
// truncate, but adding a zero is exact. The 4 covers 1/sqrt(n), from an approximate root, and its product.
inline double hadamard_error(int64_t nonzero) { return 2 * kEps * static_cast<double>(nonzero + 4); }

inline Bounded hadamard(const HadamardArgs& a, const Arithmetic& arithmetic = {}) {
  Bounded y = Bounded::zeros(a.x.shape);
  const double root = std::sqrt(static_cast<double>(a.width()));
  const auto merges = static_cast<double>(arithmetic.merges);
  for (int64_t t = 0; t < a.tokens(); ++t) {
    std::vector<double> row = row_of(a.x, a.x.at(t));
    double mass = 0;
    int64_t nonzero = 0;
    for (const double x : row) {
      mass += std::abs(x) / root;
      nonzero += x != 0 ? 1 : 0;
    }
    // Each output is made of at most n partial sums, and of their magnitudes, which add up to at most `mass`.
    const double relative =
        (1 + hadamard_error(nonzero)) * std::pow(1 + arithmetic.partials.relative, merges) - 1;
    const double underflow =
        static_cast<double>(nonzero) * (kTiniest + merges * arithmetic.partials.absolute);
    y.bound.select(0, t).fill(relative * mass + underflow);
    hadamard_row(row);
    y.value.write_row(y.value.at(t), row.data());
  }
  return y;
}

}  // namespace attncheck::reference
