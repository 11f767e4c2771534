// Scales and codes. These results are exact, so they are computed in fp32, as they are defined.
#pragma once

#include <cmath>
#include <span>

#include "core/block_scaling.h"
#include "reference/code_vectors.h"

namespace attncheck::reference {

inline std::vector<double> row_of(const Tensor& tensor, const std::byte* first) {
  std::vector<double> values(tensor.shape.back());
  tensor.read_row(first, values.data());
  return values;
}

inline float amax_of(std::span<const double> block) {
  double even = 0;  // two maxima, so that neither waits for the other
  double odd = block.empty() ? 0 : std::max(0.0, std::abs(block.back()));
  for (size_t i = 1; i < block.size(); i += 2) {
    even = std::max(even, std::abs(block[i - 1]));
    odd = std::max(odd, std::abs(block[i]));
  }
  return static_cast<float>(std::max(even, odd));
}

// Before it is rounded to the type of the scales. It never falls as amax rises.
inline float unrounded_scale(float amax, const BlockScaling& rule, bool divides) {
  amax = std::max(amax, rule.least_amax);
  const float top = rule.top * rule.tensor_scale;
  const float scale = std::max(divides ? amax / top : amax * (1 / top), rule.least_scale);
  if (rule.inverts && scale < FLT_MIN) return 0;
  if (!rule.pow2) return scale;
  const float below = std::ldexp(1.0F, std::ilogb(scale));
  return below == scale ? scale : 2 * below;
}

// As it is stored.
inline float scale_of(float amax, const BlockScaling& rule, bool divides) {
  return ScaleType{rule.scale_type}.rounded(unrounded_scale(amax, rule, divides));
}

// What the block's numbers are divided by.
inline float divisor_of(float amax, const BlockScaling& rule, bool divides) {
  return rule.inverts ? unrounded_scale(amax, rule, divides)
                      : scale_of(amax, rule, divides) * rule.tensor_scale;
}

inline float quotient_of(float x, float divisor, bool inverts) {
  if (divisor == 0) return std::copysign(0.0F, x);
  return inverts ? x * (1 / divisor) : x / divisor;
}

// The store saturates. A block's quotients pass `top` by at most a rounding, unless the format ends there.
inline void store_codes(std::span<const double> x, float divisor, DType format, std::byte* codes,
                        bool inverts = false) {
  const CodeType type{format};
  const int64_t done = divisor > 0 ? CodeVectors(format).store(x, divisor, inverts, codes) : 0;
  for (int64_t i = done; i < std::ssize(x); ++i)
    type.set(codes, i, type.encode(quotient_of(static_cast<float>(x[i]), divisor, inverts)));
}

inline void quantize_block(std::span<const double> x, const BlockScaling& rule, std::byte* codes,
                           std::byte* scale_bytes) {
  const ScaleType type{rule.scale_type};
  const float unrounded = unrounded_scale(amax_of(x), rule, rule.divides);
  const float scale = type.rounded(unrounded);
  store_codes(x, rule.inverts ? unrounded : scale * rule.tensor_scale, rule.format, codes, rule.inverts);
  type.store(scale_bytes, scale);
}

}  // namespace attncheck::reference
