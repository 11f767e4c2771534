// Quotients as codes, four at a time. The results are those of CodeType::encode.
#pragma once

#include <array>
#include <cstring>
#include <span>

#include "core/stored_codes.h"

namespace attncheck::reference {

class CodeVectors {
 public:
  explicit CodeVectors(DType dtype)
      : dtype_(dtype),
        format_(is_fp8(dtype) ? format_of(dtype) : Format{2, 1, 1, Specials::finite}),
        largest_(std::bit_cast<int32_t>(largest_of(dtype))) {}

  // Stores the codes of x / divisor, or of x * (1 / divisor), from the start of `x`. Returns how many: it
  // leaves the last few, and stops before a NaN.
  int64_t store(std::span<const double> x, float divisor, bool inverts, std::byte* codes) const {
    const float reciprocal = 1 / divisor;
    int64_t done = 0;
    for (; done + 4 <= std::ssize(x); done += 4) {
      Doubles wide;
      std::memcpy(&wide, &x[done], sizeof wide);
      const Floats numbers = __builtin_convertvector(wide, Floats);
      const auto bits = reinterpret_cast<Ints>(inverts ? numbers * reciprocal : numbers / divisor);
      const Ints magnitudes = bits & kMagnitude;
      const auto nans = reinterpret_cast<Halves>(magnitudes > kExponent);
      if ((nans[0] | nans[1]) != 0) break;
      const Ints saturated = magnitudes < largest_ ? magnitudes : largest_;
      put(dtype_ == DType::i8 ? integers(saturated, bits < 0) : floats(saturated, bits < 0), codes, done);
    }
    return done;
  }

 private:
  using Doubles [[gnu::vector_size(32)]] = double;
  using Floats [[gnu::vector_size(16)]] = float;
  using Ints [[gnu::vector_size(16)]] = int32_t;
  using Halves [[gnu::vector_size(16)]] = int64_t;

  static constexpr int32_t kMagnitude = 0x7fffffff;
  static constexpr int32_t kExponent = 0x7f800000;

  static float largest_of(DType dtype) {
    static const std::array<double, 3> fp8{largest(kE4M3FN), largest(kE4M3FNUZ), largest(kE5M2)};
    if (!is_fp8(dtype)) return dtype == DType::i8 ? 127 : e2m1::kLargest;
    return static_cast<float>(fp8.at(static_cast<size_t>(dtype) - static_cast<size_t>(DType::e4m3fn)));
  }

  static Ints integers(Ints magnitudes, Ints negative) {
    const Ints rounded = (__builtin_convertvector(2 * reinterpret_cast<Floats>(magnitudes), Ints) + 1) >> 1;
    return (negative ? -rounded : rounded) & 0xff;
  }

  // The sum with a power of two whose last place is the format's step rounds a number, and counts its steps.
  Ints floats(Ints magnitudes, Ints negative) const {
    const int dropped = kF32.mantissa_bits - format_.mantissa_bits;
    const int32_t least_normal = (kF32.bias + 1 - format_.bias) << kF32.mantissa_bits;
    const Ints binade = magnitudes > least_normal ? magnitudes & kExponent : least_normal;
    const Ints anchor = binade + (dropped << kF32.mantissa_bits);
    const Floats sum = reinterpret_cast<Floats>(magnitudes) + reinterpret_cast<Floats>(anchor);
    const Ints codes = reinterpret_cast<Ints>(sum) - anchor + ((binade - least_normal) >> dropped);
    const Ints is_signed = format_.specials == Specials::unsigned_zero ? negative & (codes != 0) : negative;
    return codes | (is_signed & static_cast<int32_t>(format_.sign_bit()));
  }

  void put(Ints four, std::byte* codes, int64_t index) const {
    const auto pairs = reinterpret_cast<Halves>(four);
    if (dtype_ == DType::u8) {
      for (int i = 0; i < 2; ++i) codes[index / 2 + i] = static_cast<std::byte>(pairs[i] | pairs[i] >> 28);
    } else {
      const auto low = static_cast<uint16_t>(pairs[0] | pairs[0] >> 24);
      const uint32_t bytes = low | static_cast<uint32_t>(pairs[1] | pairs[1] >> 24) << 16U;
      std::memcpy(codes + index, &bytes, sizeof bytes);
    }
  }

  DType dtype_;
  Format format_;    // e2m1's, unless the codes are FP8
  int32_t largest_;  // as fp32 bits
};

}  // namespace attncheck::reference
