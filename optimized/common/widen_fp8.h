// FP8 codes as 16-bit numbers, which both hold every FP8 value.
#pragma once

#include <type_traits>

#include "optimized/common/tensors.h"

namespace attncheck::optimized {

// An FP8 code moved under an fp16 exponent is its value times a power of two, subnormals included.
class Fp8Decoder {
 public:
  GPU_DEVICE explicit Fp8Decoder(DType dtype)
      : shift_(dtype == DType::e5m2 ? 8 : 7),
        factor_(dtype == DType::e5m2     ? 1.0F
                : dtype == DType::e4m3fn ? 256.0F
                                         : 128.0F),
        nan_mask_(dtype == DType::e4m3fnuz ? 0xff : 0x7f),
        nan_code_(dtype == DType::e4m3fnuz ? 0x80 : 0x7f) {}

  GPU_DEVICE float operator()(uint32_t code) const {
    const uint32_t half =
        (code & nan_mask_) == nan_code_ ? 0x7fffU : (code & 0x80U) << 8U | (code & 0x7fU) << shift_;
    return gpu::to_float(gpu::F16{static_cast<uint16_t>(half)}) * factor_;
  }

 private:
  uint32_t shift_;
  float factor_;
  uint32_t nan_mask_;
  uint32_t nan_code_;
};

// The same idea under T's own exponent, two codes at a time: four instructions a pair on NVIDIA.
template <class T>
class Fp8Widener {
  static constexpr bool kHalf = std::is_same_v<T, gpu::F16>;
  static constexpr uint32_t kMantissaBits = kHalf ? 10 : 7;
  static constexpr uint32_t kBias = kHalf ? 15 : 127;
  static constexpr uint32_t kEachHalf = 0x00010001;
  static constexpr uint32_t kEachByte = 0x01010101;

 public:
  using Numbers = gpu::Vector<gpu::Words<4>, 2>;

  GPU_DEVICE explicit Fp8Widener(DType dtype)
      : e5m2_(dtype == DType::e5m2), fnuz_(dtype == DType::e4m3fnuz) {}

  // Sixteen codes, of which any that is not finite may become any number.
  GPU_DEVICE Numbers finite(gpu::Words<4> codes) const {
    Numbers wide;
    GPU_UNROLL
    for (int i = 0; i < 8; ++i)
      wide.at[i / 4].at[i % 4] = as_finite(gpu::spread_bytes(codes.at[i / 2], i % 2));
    return wide;
  }

  // Sixteen codes.
  GPU_DEVICE Numbers operator()(gpu::Words<4> codes) const {
    Numbers wide = finite(codes);
    uint32_t marks = 0;
    GPU_UNROLL
    for (const uint32_t four : codes.at) marks |= not_finite(four);
    if (marks == 0) return wide;

    // A full exponent over the mantissa is what e5m2 means; the other formats have only NaN.
    const uint32_t fill = e5m2_ ? 0x8000U - (1U << kMantissaBits) : 0x7fffU;
    GPU_UNROLL
    for (int i = 0; i < 8; ++i)
      wide.at[i / 4].at[i % 4] |= gpu::spread_bytes(not_finite(codes.at[i / 2]) >> 7U, i % 2) * fill;
    return wide;
  }

 private:
  // After the shift, adding ones between the code's sign and T's carries the one to the other.
  GPU_DEVICE uint32_t as_finite(uint32_t pair) const {
    const uint32_t shifter = 1U << (kMantissaBits - (e5m2_ ? 2 : 3));
    const uint32_t carried = pair * shifter + (0x8000U - 0x80U * shifter) * kEachHalf;
    const uint32_t bias = e5m2_ ? 15 : fnuz_ ? 8 : 7;
    return gpu::scale_pair<T>(carried & (0x8000U + 0x7fU * shifter) * kEachHalf,
                              ((2 * kBias - bias) << kMantissaBits) * kEachHalf);
  }

  // The top bit of each byte that is NaN or infinite: a magnitude from 0x7c (e5m2) or 0x7f on, or fnuz's -0.
  GPU_DEVICE uint32_t not_finite(uint32_t four) const {
    const uint32_t flip = fnuz_ ? ~0U : 0;
    const uint32_t past = ((four ^ flip) & 0x7fU * kEachByte) + (e5m2_ ? 4 : 1) * kEachByte;
    return past & (four | ~flip) & 0x80U * kEachByte;
  }

  bool e5m2_;
  bool fnuz_;
};

}  // namespace attncheck::optimized
