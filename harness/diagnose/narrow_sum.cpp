#include "harness/diagnose/narrow_sum.h"

#include <array>

namespace attncheck {
namespace {

constexpr size_t kChannels = 32;  // aligned at a time

void add_aligned(Rounder round, std::span<double> sums, std::span<const double> weights, const float* rows,
                 size_t stride) {
  const size_t width = sums.size();
  std::array<double, kChannels> units{};
  for (size_t c = 0; c < width; ++c) units[c] = round.step * binade_of(sums[c]);
  for (size_t i = 0; i < weights.size(); ++i) {  // a product's exponent is the sum of its factors'
    const double factor = round.step * binade_of(weights[i]);
#pragma omp simd
    for (size_t c = 0; c < width; ++c) units[c] = larger(units[c], factor * binade_of(rows[i * stride + c]));
  }
  for (size_t c = 0; c < width; ++c) sums[c] = to_multiple(sums[c], units[c], true);
  for (size_t i = 0; i < weights.size(); ++i) {
    const double weight = weights[i];
#pragma omp simd
    for (size_t c = 0; c < width; ++c) sums[c] += to_multiple(weight * rows[i * stride + c], units[c], true);
  }
}

}  // namespace

void Accumulator::add(std::span<double> sums, std::span<const double> weights, const float* rows) const {
  const size_t width = sums.size();
  const Rounder round = rounder;
  for (size_t c = 0; aligns && c < width; c += kChannels)
    add_aligned(round, sums.subspan(c, std::min(kChannels, width - c)), weights, rows + c, width);
  for (size_t i = 0; !aligns && i < weights.size(); ++i) {
    const double weight = weights[i];
#pragma omp simd
    for (size_t c = 0; c < width; ++c) sums[c] += weight * rows[i * width + c];
  }
  if (round.step == 0) return;
#pragma omp simd
  for (size_t c = 0; c < width; ++c) sums[c] = round(sums[c]);
}

double Accumulator::dot(std::span<const double> a, const float* b) const {
  const size_t count = a.size();
  const size_t step = rounder.step == 0 ? count : static_cast<size_t>(block);
  double sum = 0;
  for (size_t begin = 0; begin < count; begin += step) {
    const size_t end = std::min(begin + step, count);
    if (aligns) {
      double largest = binade_of(sum);
      for (size_t i = begin; i < end; ++i) largest = larger(largest, binade_of(a[i]) * binade_of(b[i]));
      const double unit = rounder.step * largest;
      sum = to_multiple(sum, unit, true);
#pragma omp simd reduction(+ : sum)
      for (size_t i = begin; i < end; ++i) sum += to_multiple(a[i] * b[i], unit, true);
    } else if (step == 1) {
      sum += a[begin] * b[begin];
    } else {
#pragma omp simd reduction(+ : sum)
      for (size_t i = begin; i < end; ++i) sum += a[i] * b[i];
    }
    sum = rounder(sum);
  }
  return sum;
}

}  // namespace attncheck
