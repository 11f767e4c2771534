// A warp's two products with 16 keys. The matrix unit multiplies codes, which are exact, and scales are
// applied outside it in fp32. So no key or value is ever rounded, whatever the range of the scales.
#pragma once

#include "optimized/attention/general/scale_stager.h"
#include "optimized/attention/score_tiles.h"

namespace attncheck::optimized {

// Sixteen keys or values of a tile, in shared memory.
template <int kWidth>
struct KeyStep {
  gpu::Shared<uint16_t> codes;  // the rows, widened
  SharedScales scales;
  int first_entry;
  int head_bits;

  template <class T>
  GPU_DEVICE gpu::SharedMatrix<T, kWidth> matrix() const {
    return {gpu::Shared<T>(codes.address())};
  }

  GPU_DEVICE int entry(int key) const { return first_entry + (key << head_bits); }

  // The scale of channel tile d, for the key in the lane's c-th column.
  GPU_DEVICE float scale(const StoredScales& stored, int c, int d) const {
    return scales.load((entry(gpu::tile_column(c)) << stored.column_bits) + (d >> stored.tile_bits));
  }
};

GPU_DEVICE bool starts_scale_block(const StoredScales& scales, int d) {
  return (d & ((1 << scales.tile_bits) - 1)) == 0;
}

// The dot products of 16 rows with the keys. query(d) is a tile of Q.
template <class T, int kWidth, class Query>
GPU_DEVICE gpu::Accumulator multiply_keys(Query query, const KeyStep<kWidth>& keys,
                                          const StoredCache& cache) {
  gpu::Accumulator scaled{};
  gpu::Accumulator block{};
  GPU_UNROLL
  for (int d = 0; d < kWidth / gpu::kTile; ++d) {
    if (d * gpu::kTile >= cache.codes.width) break;
    gpu::multiply_add<T>(block, query(d),
                         gpu::load_right_transposed(keys.template matrix<T>(), 0, d * gpu::kTile));
    if (!cache.scales.present()) continue;
    if (!starts_scale_block(cache.scales, d + 1) && (d + 1) * gpu::kTile < cache.codes.width) continue;
    GPU_UNROLL
    for (int c = 0; c < gpu::kTileColumns; ++c) {
      const float scale = keys.scale(cache.scales, c, d);
      GPU_UNROLL
      for (int r = 0; r < gpu::kTileRows; ++r) scaled.at[r][c] += block.at[r][c] * scale;
    }
    block = {};
  }
  GPU_UNROLL
  for (int r = 0; r < gpu::kTileRows; ++r) {
    GPU_UNROLL
    for (int c = 0; c < gpu::kTileColumns; ++c) scaled.at[r][c] += block.at[r][c];
  }
  return scaled;
}

template <class T, int kWidth>
GPU_DEVICE void add_plain_values(gpu::Accumulator (&sums)[kWidth / gpu::kTile],
                                 const gpu::Accumulator& weights, const KeyStep<kWidth>& values, int width) {
  const gpu::Operand left = gpu::to_left<T>(weights);
  GPU_UNROLL
  for (int d = 0; d < kWidth / gpu::kTile; ++d) {
    if (d * gpu::kTile >= width) break;
    gpu::multiply_add<T>(sums[d], left, gpu::load_right(values.template matrix<T>(), 0, d * gpu::kTile));
  }
}

// The sums of scaled values are this many times too large. It exceeds every code, so a weight times a scale
// underflows only if its product with the code would.
inline constexpr float kScaledSumFactor = 512;

// Each weight is multiplied by its value's scale. fp16 lacks the range for that, and bf16 the precision that
// an fp16 call is owed. So the product is split into two bf16 numbers, which keep 16 bits of it, and the
// codes must be in bf16.
template <int kWidth>
GPU_DEVICE void add_scaled_values(gpu::Accumulator (&sums)[kWidth / gpu::kTile],
                                  const gpu::Accumulator& weights, const KeyStep<kWidth>& values,
                                  const StoredCache& cache) {
  using gpu::BF16;
  gpu::Operand high{};
  gpu::Operand low{};
  GPU_UNROLL
  for (int d = 0; d < kWidth / gpu::kTile; ++d) {
    if (d * gpu::kTile >= cache.codes.width) break;
    if (starts_scale_block(cache.scales, d)) {
      gpu::Accumulator leading;
      gpu::Accumulator rest;
      GPU_UNROLL
      for (int c = 0; c < gpu::kTileColumns; ++c) {
        const float scale = values.scale(cache.scales, c, d) * kScaledSumFactor;
        GPU_UNROLL
        for (int r = 0; r < gpu::kTileRows; ++r) {
          const float product = weights.at[r][c] * scale;
          leading.at[r][c] = gpu::bit_cast<float>(gpu::bit_cast<uint32_t>(product) & 0xffff0000U);
          rest.at[r][c] = product - leading.at[r][c];
        }
      }
      high = gpu::to_left<BF16>(leading);
      low = gpu::to_left<BF16>(rest);
    }
    const gpu::Operand codes = gpu::load_right(values.template matrix<BF16>(), 0, d * gpu::kTile);
    gpu::multiply_add<BF16>(sums[d], high, codes);
    gpu::multiply_add<BF16>(sums[d], low, codes);
  }
}

}  // namespace attncheck::optimized
