// Rounds as a kernel does, for the models that reproduce its error.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

#include "core/formats.h"

namespace attncheck {

inline constexpr Format kTf32{8, 10, 127, Specials::ieee};

// Unlike std::max it returns no reference, which would keep a loop from being vectorized.
inline double larger(double a, double b) { return a > b ? a : b; }

// x or 0, without a branch.
inline double kept_if(bool keeps, double x) {
  return std::bit_cast<double>(std::bit_cast<uint64_t>(x) & (keeps ? ~uint64_t{0} : 0));
}

// The largest power of two that |x| reaches, or 0.
inline double binade_of(double x) {
  return std::bit_cast<double>(std::bit_cast<uint64_t>(x) & uint64_t{0x7ff} << 52U);
}

// To a multiple of `unit`, which is a power of two. A unit of 0 leaves x as it is.
inline double to_multiple(double x, double unit, bool truncates) {
  const double shift = 0x1.8p52 * unit;  // a double of this size has no bits below `unit`
  const double nearest = (x + shift) - shift;
  const double back = std::copysign(unit, x) * static_cast<double>(truncates);
  return nearest - kept_if(std::abs(nearest) > std::abs(x), back);
}

// It underflows as its format does, but never overflows. The default leaves every number as it is.
struct Rounder {
  double step = 0;        // the unit in the last place of 1
  double least_step = 0;  // that of a subnormal
  bool truncates = false;

  static Rounder to(const Format& format, bool truncating = false) {
    const double of_one = std::ldexp(1.0, -format.mantissa_bits);
    return {of_one, std::ldexp(of_one, 1 - format.bias), truncating};
  }

  bool is_narrow() const { return step > 0x1p-23; }  // than fp32
  double unit_at(double x) const { return larger(step * binade_of(x), least_step); }
  double operator()(double x) const { return to_multiple(x, unit_at(x), truncates); }

  // What rounds to nearest as x is truncated.
  double as_if_truncated(double x) const {
    return std::copysign(std::max(std::abs(x) - unit_at(x) / 2, 0.0), x);
  }

  bool operator==(const Rounder&) const = default;
};

inline double flushed_to_zero(double x, double below) { return kept_if(!(std::abs(x) < below), x); }

// `factor` and its products are in fp32 first, as in a kernel. That decides ties, which are common in 16
// bits.
std::vector<float> rounded_products(std::span<const float> numbers, double factor, Rounder round,
                                    double flush_below);

}  // namespace attncheck
