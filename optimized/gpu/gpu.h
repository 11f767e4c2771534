// The portability layer: all that a kernel may use. See docs/internals/kernels.md.
#pragma once

#include <cmath>

#include "optimized/gpu/views.h"

#ifdef GPU_EMULATED
#include "optimized/gpu/instructions_emulated.h"
#elif defined(GPU_AMD)
#include "optimized/gpu/instructions_hip.h"
#else
#include "optimized/gpu/instructions_cuda.h"
#endif

namespace attncheck::gpu {

inline constexpr float kInf = INFINITY;

GPU_DEVICE int lane_id() { return thread_id() % kLanes; }
GPU_DEVICE int warp_id() { return thread_id() / kLanes; }

// The value that `source_lane` holds. Every lane of the warp must take part.
template <class T>
GPU_DEVICE T shuffle(T value, int source_lane, Site site = Site::current()) {
  auto words = bit_cast<Words<sizeof(T) / 4>>(value);
  GPU_UNROLL
  for (uint32_t& word : words.at) word = shuffle_word(word, source_lane, site);
  return bit_cast<T>(words);
}

// Combines the values of lanes that differ only in the bits from kLow up to, but not including, kHigh.
template <int kLow = 1, int kHigh = kLanes, class T, class Combine>
GPU_DEVICE T reduce_lanes(T value, Combine combine, Site site = Site::current()) {
  GPU_UNROLL
  for (int bit = kLow; bit < kHigh; bit *= 2)
    value = combine(value, gpu::shuffle(value, lane_id() ^ bit, site));
  return value;
}

struct Sum {
  template <class T>
  GPU_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  template <class T>
  GPU_DEVICE T operator()(T a, T b) const {
    return max(a, b);
  }
};

}  // namespace attncheck::gpu
