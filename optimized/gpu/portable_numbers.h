// 16-bit conversions in plain C++, for AMD devices and the emulator.
#pragma once

#include <type_traits>

#include "optimized/gpu/target.h"

namespace attncheck::gpu {

template <class T>
GPU_DEVICE float to_float(T value) {
  if constexpr (std::is_same_v<T, F16>) {
    return static_cast<float>(bit_cast<_Float16>(value.bits));
  } else {
    return bit_cast<float>(uint32_t{value.bits} << 16U);
  }
}

template <class T>
GPU_DEVICE uint32_t round_to(float value) {
  if constexpr (std::is_same_v<T, F16>) {
    return bit_cast<uint16_t>(static_cast<_Float16>(value));
  } else {
    const auto bits = bit_cast<uint32_t>(value);
    if ((bits & 0x7fffffffU) > 0x7f800000U)
      return 0x7fffU;  // NaN, which the carry below could turn into zero
    return (bits + 0x7fffU + (bits >> 16U & 1U)) >> 16U;
  }
}

// Two numbers rounded to nearest even; `low` comes first in memory.
template <class T>
GPU_DEVICE uint32_t pack(float low, float high) {
  return round_to<T>(low) | round_to<T>(high) << 16U;
}

}  // namespace attncheck::gpu
