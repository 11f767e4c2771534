#include "harness/diagnose/rounder.h"

namespace attncheck {

std::vector<float> rounded_products(std::span<const float> numbers, double factor, Rounder round,
                                    double flush_below) {
  std::vector<float> products(numbers.size());
  const auto narrow = static_cast<float>(factor);
  const size_t count = numbers.size();
#pragma omp simd
  for (size_t i = 0; i < count; ++i)
    products[i] = static_cast<float>(flushed_to_zero(round(numbers[i] * narrow), flush_below));
  return products;
}

}  // namespace attncheck
