// The six floating-point formats, as bit patterns. Rounding is to nearest, ties to even.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

namespace attncheck {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

enum class Specials : uint8_t {
  ieee,          // the top exponent holds infinities and NaNs
  finite,        // no infinities; the all-ones magnitude is NaN
  unsigned_zero  // no infinities; the code of -0 is NaN
};

struct Format {
  int exponent_bits;
  int mantissa_bits;
  int bias;
  Specials specials;

  constexpr int bits() const { return 1 + exponent_bits + mantissa_bits; }
  constexpr uint32_t sign_bit() const { return 1U << (bits() - 1); }
  constexpr uint32_t top_exponent() const { return sign_bit() - (1U << mantissa_bits); }
  constexpr uint32_t nan_code() const {
    return specials == Specials::unsigned_zero ? sign_bit() : sign_bit() - 1;
  }
  constexpr uint32_t largest_code() const {
    return specials == Specials::ieee ? top_exponent() - 1
                                      : sign_bit() - (specials == Specials::finite ? 2 : 1);
  }
  constexpr bool is_finite(uint32_t code) const {
    return specials == Specials::unsigned_zero ? code != sign_bit()
                                               : (code & (sign_bit() - 1)) <= largest_code();
  }
};

inline constexpr Format kF32{8, 23, 127, Specials::ieee};
inline constexpr Format kF16{5, 10, 15, Specials::ieee};
inline constexpr Format kBF16{8, 7, 127, Specials::ieee};
inline constexpr Format kE4M3FN{4, 3, 7, Specials::finite};
inline constexpr Format kE4M3FNUZ{4, 3, 8, Specials::unsigned_zero};
inline constexpr Format kE5M2{5, 2, 15, Specials::ieee};

inline double decode(const Format& format, uint32_t code) {
  const uint32_t magnitude = code & (format.sign_bit() - 1);
  const double sign = code == magnitude ? 1 : -1;
  if (!format.is_finite(code)) {
    return format.specials == Specials::ieee && magnitude == format.top_exponent() ? sign * kInfinity : kNaN;
  }
  const uint32_t one = 1U << format.mantissa_bits;
  const int exponent = static_cast<int>(magnitude / one);
  const uint32_t mantissa = magnitude % one + (exponent > 0 ? one : 0);
  return sign * std::ldexp(mantissa, std::max(exponent, 1) - format.bias - format.mantissa_bits);
}

// Rounds once, from float64. FP8 saturates; the wider formats overflow to infinity.
inline uint32_t encode(const Format& format, double value) {
  if (std::isnan(value)) return format.nan_code();
  const auto bits = std::bit_cast<uint64_t>(value);
  const int exponent = static_cast<int>(bits >> 52U & 0x7ffU) - 1023;
  const int least_exponent = 1 - format.bias;
  const uint64_t mantissa = (bits & ((uint64_t{1} << 52U) - 1)) | uint64_t{1} << 52U;
  const int dropped = std::min(63, 52 - format.mantissa_bits + std::max(0, least_exponent - exponent));
  const uint64_t kept =
      (mantissa + (uint64_t{1} << (dropped - 1)) - 1 + (mantissa >> dropped & 1U)) >> dropped;
  // The leading 1 of `kept`, and a carry out of it, add to the exponent field.
  const uint64_t rounded =
      (static_cast<uint64_t>(std::max(0, exponent - least_exponent)) << format.mantissa_bits) + kept;
  const uint32_t limit = format.bits() == 8 ? format.largest_code() : format.top_exponent();
  const auto magnitude = static_cast<uint32_t>(std::min<uint64_t>(rounded, limit));
  if (magnitude == 0 && format.specials == Specials::unsigned_zero) return 0;
  return magnitude | (std::signbit(value) ? format.sign_bit() : 0);
}

inline double largest(const Format& format) { return decode(format, format.largest_code()); }

}  // namespace attncheck
