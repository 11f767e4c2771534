// Arithmetic whose accuracy must not depend on the compiler's options.
#pragma once

#include "optimized/gpu/gpu.h"

namespace attncheck::gpu {

// Correctly rounded. clang divides that way for AMD devices unless it is told not to.
GPU_DEVICE float divide(float a, float b) {
#if defined(GPU_NVIDIA) && !defined(GPU_EMULATED)
  return __fdiv_rn(a, b);
#else
  return a / b;
#endif
}

struct SinCos {
  float sin;
  float cos;
};

// With a full reduction of the angle, which the hardware's instructions lack.
GPU_DEVICE SinCos sin_cos(float angle) {
  SinCos result{};
  ::sincosf(angle, &result.sin, &result.cos);
  return result;
}

}  // namespace attncheck::gpu
