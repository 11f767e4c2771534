// e2m1 codes as 16-bit numbers, and e8m0 scales as fp32. Both are exact.
#pragma once

#include <type_traits>

#include "optimized/common/tensors.h"

namespace attncheck::optimized {

// The eight codes of a word, as eight numbers of type T. A code that is moved under T's exponent is its value
// times a power of two, as in Fp8Widener.
template <class T>
GPU_DEVICE gpu::Words<4> widen_fp4(uint32_t codes) {
  constexpr bool kHalf = std::is_same_v<T, gpu::F16>;
  constexpr uint32_t kMantissaBits = kHalf ? 10 : 7;
  constexpr uint32_t kBias = kHalf ? 15 : 127;
  constexpr uint32_t kEachHalf = 0x00010001;
  constexpr uint32_t kShifter = 1U << (kMantissaBits - 1);
  gpu::Words<4> wide;
  GPU_UNROLL
  for (int i = 0; i < 4; ++i) {
    const uint32_t pair = (codes >> (8 * i) & 0xffU) * 0x1001U & 0xfU * kEachHalf;
    const uint32_t carried =
        pair * kShifter + (0x8000U - 8 * kShifter) * kEachHalf;  // carries the sign to T's
    wide.at[i] = gpu::scale_pair<T>(carried & (0x8000U + 7 * kShifter) * kEachHalf,
                                    ((2 * kBias - 1) << kMantissaBits) * kEachHalf);
  }
  return wide;
}

// The byte 0 gives 2^-127, which is subnormal, and 255 gives NaN.
GPU_DEVICE float widen_e8m0(uint32_t code) {
  constexpr uint32_t kTopOfMantissa = 1U << 22U;
  return gpu::bit_cast<float>(code << 23U | (code == 0 || code == 255 ? kTopOfMantissa : 0));
}

}  // namespace attncheck::optimized
