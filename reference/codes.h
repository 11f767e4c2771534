// FP8 scales and codes. These results are exact, so they are computed in fp32, as they are defined.
#pragma once

#include <cmath>
#include <cstring>
#include <span>

#include "core/block_scaling.h"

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

inline float scale_of(float amax, const BlockScaling& rule, bool divides) {
  amax = std::max(amax, rule.least_amax);
  const float scale = std::max(divides ? amax / rule.top : amax * (1 / rule.top), rule.least_scale);
  const float below = std::ldexp(1.0F, std::ilogb(scale));
  return !rule.pow2 || below == scale ? scale : 2 * below;
}

// The store saturates. A block's quotients pass `top` by at most a rounding, and so need no other clamp.
inline void store_codes(std::span<const double> x, float scale, DType format, std::byte* codes) {
  for (const double value : x)
    *codes++ = static_cast<std::byte>(encode(format_of(format), static_cast<float>(value) / scale));
}

inline void quantize_block(std::span<const double> x, const BlockScaling& rule, std::byte* codes,
                           std::byte* scale_bytes) {
  const float scale = scale_of(amax_of(x), rule, rule.divides);
  store_codes(x, scale, rule.format, codes);
  std::memcpy(scale_bytes, &scale, sizeof scale);
}

}  // namespace attncheck::reference
