// Neighbouring lanes that share one short row, eight numbers to a lane.
#pragma once

#include <bit>

#include "optimized/common/tensors.h"

namespace attncheck::optimized {

// Rows that are made of whole chunks.
inline Rows rows_of(const Tensor& tensor) {
  if (tensor.shape.back() % kChunk != 0)
    throw gpu::Unsupported("the rows of " + tensor.name + " must be multiples of 8 long");
  return Rows(tensor);
}

// [T,n] as [T,n/block,block].
inline Tensor in_blocks(Tensor tensor, int64_t block) {
  tensor.shape = {tensor.shape[0], tensor.shape[1] / block, block};
  tensor.strides = {tensor.strides[0], tensor.strides[1] * block, tensor.strides[1]};
  return tensor;
}

// Every lane of a warp must take part in `reduce` and `hadamard`, also those past the last row.
struct LaneGroup {
  static constexpr int kThreads = 128;   // of a block
  static constexpr int kMostLanes = 32;  // on either vendor

  int lanes = 1;  // a power of two

  LaneGroup() = default;
  explicit LaneGroup(int64_t width)
      : lanes(static_cast<int>(
            std::bit_ceil(static_cast<uint64_t>(gpu::min<int64_t>(ceil_div(width, kChunk), kMostLanes))))) {}

  gpu::Grid grid(int64_t rows) const { return {ceil_div(rows * lanes, kThreads)}; }

  GPU_DEVICE int64_t row() const {
    return int64_t{gpu::block_x()} * (kThreads / lanes) + gpu::thread_id() / lanes;
  }
  GPU_DEVICE int column() const { return gpu::thread_id() % lanes * kChunk; }
  GPU_DEVICE int width() const { return lanes * kChunk; }

  template <class Combine>
  GPU_DEVICE float reduce(float value, Combine combine) const {
    for (int bit = 1; bit < lanes; bit *= 2)
      value = combine(value, gpu::shuffle(value, gpu::lane_id() ^ bit));
    return value;
  }

  // The Hadamard transform of the group's numbers, without its factor: three rounds of butterflies in a
  // lane's registers, and the rest between lanes.
  GPU_DEVICE void hadamard(float* values) const {
    GPU_UNROLL
    for (int bit = 1; bit < kChunk; bit *= 2) {
      GPU_UNROLL
      for (int i = 0; i < kChunk; ++i) {
        if ((i & bit) != 0) continue;
        const float upper = values[i | bit];
        values[i | bit] = values[i] - upper;
        values[i] += upper;
      }
    }
    for (int bit = 1; bit < lanes; bit *= 2) {
      const bool upper = (gpu::lane_id() & bit) != 0;
      GPU_UNROLL
      for (int i = 0; i < kChunk; ++i)
        values[i] = gpu::shuffle(values[i], gpu::lane_id() ^ bit) + (upper ? -values[i] : values[i]);
    }
  }
};

}  // namespace attncheck::optimized
