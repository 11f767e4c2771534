// Scales and codes. These results are exact, so they are computed in fp32, as they are defined.
#pragma once

#include <cmath>
#include <span>

#include "core/block_scaling.h"
#include "core/stored_codes.h"

namespace attncheck::reference {

inline std::vector<double> row_of(const Tensor& tensor, const std::byte* first) {
  std::vector<double> values(tensor.shape.back());
  tensor.read_row(first, values.data());
  return values;
}

inline float amax_of(std::span<const double> block) {
  double amax = 0;
  for (const double x : block) amax = std::max(amax, std::abs(x));
  return static_cast<float>(amax);
}

// Before it is rounded to the type of the scales. It never falls as amax rises.
inline float unrounded_scale(float amax, const BlockScaling& rule, bool divides) {
  amax = std::max(amax, rule.least_amax);
  const float top = rule.top * rule.tensor_scale;
  const float scale = std::max(divides ? amax / top : amax * (1 / top), rule.least_scale);
  if (rule.inverts && scale < FLT_MIN) return 0;
  const float below = std::ldexp(1.0F, std::ilogb(scale));
  return !rule.pow2 || below == scale ? scale : 2 * below;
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
  for (int64_t i = 0; i < std::ssize(x); ++i)
    type.set(codes, i, type.encode(quotient_of(static_cast<float>(x[i]), divisor, inverts)));
}

inline void quantize_block(std::span<const double> x, const BlockScaling& rule, std::byte* codes,
                           std::byte* scale_bytes) {
  const float amax = amax_of(x);
  store_codes(x, divisor_of(amax, rule, rule.divides), rule.format, codes, rule.inverts);
  ScaleType{rule.scale_type}.store(scale_bytes, scale_of(amax, rule, rule.divides));
}

}  // namespace attncheck::reference
