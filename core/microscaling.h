// The two formats that have no tensor type of their own, and are kept in `u8`: e2m1 numbers and e8m0 scales.
#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "core/formats.h"

namespace attncheck::e2m1 {

inline constexpr uint32_t kSign = 8;
inline constexpr std::array<double, 8> kMagnitudes{0, 0.5, 1, 1.5, 2, 3, 4, 6};
inline constexpr double kLargest = kMagnitudes.back();

constexpr double decode(uint32_t code) {
  return (code & kSign) != 0 ? -kMagnitudes[code % kSign] : kMagnitudes[code % kSign];
}

// Saturates, rounds ties to the even code, and keeps the sign of what rounds to 0.
inline uint32_t encode(double value) {
  uint32_t code = 0;
  for (uint32_t upper = 1; upper < kMagnitudes.size(); ++upper) {
    const double half_way = (kMagnitudes[upper - 1] + kMagnitudes[upper]) / 2;
    if (upper % 2 == 0 ? std::abs(value) >= half_way : std::abs(value) > half_way) code = upper;
  }
  return std::signbit(value) ? code | kSign : code;
}

// A byte holds two codes, the even-numbered one in its low four bits.
inline uint32_t code_at(const std::byte* codes, int64_t i) {
  return std::to_integer<uint32_t>(codes[i / 2]) >> (i % 2 * 4) & 0xfU;
}

inline void set_code(std::byte* codes, int64_t i, uint32_t code) {
  const int64_t shift = i % 2 * 4;
  codes[i / 2] = (codes[i / 2] & ~(std::byte{0xf} << shift)) | static_cast<std::byte>(code << shift);
}

}  // namespace attncheck::e2m1

namespace attncheck::e8m0 {

inline constexpr int kBias = 127;
inline constexpr uint32_t kNanCode = 255;

inline double decode(uint32_t code) {
  return code == kNanCode ? kNaN : std::ldexp(1.0, static_cast<int>(code) - kBias);
}

// For a power of two from 2^-127 to 2^127.
inline uint32_t encode(double scale) { return static_cast<uint32_t>(std::ilogb(scale) + kBias); }

}  // namespace attncheck::e8m0
