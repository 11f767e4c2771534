// Which of the four builds this is. The build defines one of GPU_NVIDIA and GPU_AMD, and GPU_EMULATED on a
// CPU.
#pragma once

#include <cstddef>
#include <cstdint>

#if defined(GPU_NVIDIA) == defined(GPU_AMD)
#error "define one of GPU_NVIDIA and GPU_AMD"
#endif

#ifdef GPU_EMULATED
#include "optimized/gpu/runtime_emulated.h"
#define GPU_DEVICE inline
#define GPU_HOST_DEVICE inline
#define GPU_INLINE_LAMBDA
#define GPU_UNROLL
#define GPU_NO_UNROLL
#else
#ifdef GPU_AMD
#include <hip/hip_runtime.h>
#else
#include <cuda_runtime.h>
#endif
#define GPU_DEVICE __device__ __forceinline__
#define GPU_HOST_DEVICE __host__ __device__ __forceinline__
// For a long lambda that several kernels share. Clang would call it, and put its captures in local memory.
#define GPU_INLINE_LAMBDA __attribute__((always_inline))
#define GPU_UNROLL _Pragma("unroll")
#define GPU_NO_UNROLL _Pragma("unroll 1")
#endif

namespace attncheck::gpu {

#ifdef GPU_AMD
inline constexpr int kLanes = 64;
inline constexpr bool kAsyncCopies = false;  // there is no copy_async
#else
inline constexpr int kLanes = 32;
inline constexpr bool kAsyncCopies = true;
#endif

// Where in a kernel a primitive was called. Only the emulator keeps it.
#ifdef GPU_EMULATED
using Site = emulator::source::Location;
#else
struct Site {
  static GPU_HOST_DEVICE Site current() { return {}; }
};
#endif

struct F16 {
  uint16_t bits;
};

struct BF16 {
  uint16_t bits;
};

// The unit of a vector access, which must be aligned to its size.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Vector {
  T at[kCount];
};

template <int kCount>
using Words = Vector<uint32_t, kCount>;

template <class T>
GPU_HOST_DEVICE constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
GPU_HOST_DEVICE constexpr T max(T a, T b) {
  return a < b ? b : a;
}

template <class T>
GPU_HOST_DEVICE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class To, class From>
GPU_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace attncheck::gpu
