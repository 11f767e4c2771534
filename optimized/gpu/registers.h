// Steers a value into a kind of register.
#pragma once

#include "optimized/gpu/target.h"

namespace attncheck::gpu {

// The opposite of `uniform`. On AMD, the result and all that follows from it are kept in vector registers,
// which leaves the few scalar ones to a long loop.
template <class T>
GPU_DEVICE T per_lane(T value) {
#ifdef __HIP_DEVICE_COMPILE__
  asm volatile("" : "+v"(value));
#endif
  return value;
}

}  // namespace attncheck::gpu
