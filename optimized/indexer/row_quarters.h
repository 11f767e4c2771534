// Operands of 16x16 products, straight from rows in global memory.
//
// Four lanes share a row of an operand. A dot product may take its channels in any order, if both sides
// agree, so each of those lanes takes 16 bytes of every 64, and nothing has to move between lanes.
#pragma once

#include "optimized/common/widen_fp4.h"
#include "optimized/common/widen_fp8.h"
#include "optimized/gpu/tiles.h"

namespace attncheck::optimized {

inline constexpr int kMostChannels = 128;
inline constexpr int kParts = kMostChannels / gpu::kTile;  // products in a dot product
inline constexpr int kQuarters = 4;
inline constexpr int kQuarterStep = gpu::kTileRows == 2 ? 1 : gpu::kTile;  // between the lanes of a row

GPU_DEVICE int quarter_id() { return gpu::lane_id() / kQuarterStep % kQuarters; }

// What the lane of this one's row that has `quarter` holds.
template <class Value>
GPU_DEVICE Value from_quarter(Value value, int quarter, gpu::Site site = gpu::Site::current()) {
  return gpu::shuffle(value, gpu::lane_id() + (quarter - quarter_id()) * kQuarterStep, site);
}

// Quarter s gets the sum of values[s] over the lanes of its row. Its bits do not depend on s.
GPU_DEVICE float sum_into_quarters(const float (&values)[kQuarters]) {
  const auto exchange = [](float low, float high, int bit) {
    const bool upper = (quarter_id() & bit) != 0;
    return (upper ? high : low) + gpu::shuffle(upper ? low : high, gpu::lane_id() ^ bit * kQuarterStep);
  };
  const float low = exchange(values[0], values[1], 1);
  const float high = exchange(values[2], values[3], 1);
  return exchange(low, high, 2);
}

// Eight numbers of row r of two left operands.
GPU_DEVICE void place_eight(gpu::Words<4> eight, gpu::Operand* two, int r) {
  GPU_UNROLL
  for (int i = 0; i < 4; ++i) two[i / 2].at[i % 2 * gpu::kTileRows + r] = eight.at[i];
}

// A lane's quarter of one row, on its way. Its numbers have kNumberBytes, and move kUnitBytes at a time.
template <class T, int kNumberBytes, int kUnitBytes>
class RowQuarter {
  using Unit = gpu::Words<kUnitBytes / 4>;
  static constexpr int kVectors = kMostChannels * kNumberBytes / 64;
  static constexpr int kVectorUnits = 16 / kUnitBytes;
  static constexpr int kUnits = kVectors * kVectorUnits;

 public:
  static constexpr bool kBlockScaled = false;

  // Past the row's end it repeats the row's start, so that no load has a condition. In a shuffled cache,
  // each 16 bytes of a row lie `spread` times as far from its start.
  GPU_DEVICE void start(const Rows& source, int64_t row, int spread = 1,
                        gpu::Site site = gpu::Site::current()) {
    GPU_UNROLL
    for (int u = 0; u < kUnits; ++u) {
      const int at = byte_of(u);
      const int spread_at = kNumberBytes == 1 ? at / 16 * 16 * spread + at % 16 : at;
      units_[u] =
          (source.data + row).template fetch<Unit>(at < source.width * kNumberBytes ? spread_at : 0, site);
    }
  }

  // Waits for it, and keeps the first `width` numbers.
  GPU_DEVICE void zero_from(int width) {
    GPU_UNROLL
    for (int u = 0; u < kUnits; ++u)
      units_[u] = gpu::Pending<Unit>(byte_of(u) < width * kNumberBytes ? units_[u].get() : Unit{});
  }

  // Makes it row r of left operands. FP8 codes that are not finite give finite numbers.
  GPU_DEVICE void finish(DType dtype, gpu::Operand (&parts)[kParts], int r) const {
    GPU_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if constexpr (kNumberBytes == 1) {
        const auto wide = Fp8Widener<T>(dtype).finite(vector(v));
        place_eight(wide.at[0], parts + 4 * v, r);
        place_eight(wide.at[1], parts + 4 * v + 2, r);
      } else {
        place_eight(vector(v), parts + 2 * v, r);
      }
    }
  }

 private:
  static GPU_DEVICE int byte_of(int u) {
    return u / kVectorUnits * 64 + quarter_id() * 16 + u % kVectorUnits * kUnitBytes;
  }

  GPU_DEVICE gpu::Words<4> vector(int v) const {
    gpu::Vector<Unit, kVectorUnits> whole;
    GPU_UNROLL
    for (int i = 0; i < kVectorUnits; ++i) whole.at[i] = units_[v * kVectorUnits + i].get();
    return gpu::bit_cast<gpu::Words<4>>(whole);
  }

  gpu::Pending<Unit> units_[kUnits];
};

// The first `count` of four bytes that lie `stride` apart, at any alignment.
template <class Byte>
GPU_DEVICE uint32_t gather_bytes(const gpu::Global<Byte>& bytes, int64_t stride, int count) {
  uint32_t word = 0;
  GPU_NO_UNROLL
  for (int i = 0; i < count; ++i) word |= uint32_t{bytes.template load<uint8_t>(i * stride)} << (8 * i);
  return word;
}

// A lane's quarter of a row of MXFP4, which is one block. In bf16, a code times its scale is exact.
class Fp4Quarter {
  static constexpr int kBlockBytes = 16;

 public:
  static constexpr bool kBlockScaled = true;

  // Past the row's end it repeats the first block. The width of `source` is in bytes.
  static GPU_DEVICE int block_in(const Rows& source) {
    return quarter_id() * kBlockBytes < source.width ? quarter_id() : 0;
  }

  // A cache has 17 bytes for each block, so with few keys to a page its rows may start anywhere.
  GPU_DEVICE void start(const Rows& source, int64_t row, int /*spread*/ = 1,
                        gpu::Site site = gpu::Site::current()) {
    const gpu::Global<std::byte> block = source.data + (row + block_in(source) * kBlockBytes);
    if (source.whole_vectors) {
      codes_ = block.fetch<gpu::Words<4>>(0, site);
      return;
    }
    // By bytes: clang would join loads of words with the load above, and make that four words too.
    gpu::Words<4> words;
    GPU_UNROLL
    for (int i = 0; i < 4; ++i) words.at[i] = gather_bytes(block + 4 * i, 1, 4);
    codes_ = gpu::Pending(words);
  }

  GPU_DEVICE void zero_from(int width) {
    codes_ = gpu::Pending(quarter_id() * kBlockBytes < width ? codes_.get() : gpu::Words<4>{});
  }

  // Makes it row r of left operands. `scale` is the block's, in e8m0.
  GPU_DEVICE void finish(uint32_t scale, gpu::Operand (&parts)[kParts], int r) const {
    const uint32_t factors = (gpu::bit_cast<uint32_t>(widen_e8m0(scale)) >> 16U) * 0x00010001U;
    const gpu::Words<4> codes = codes_.get();
    GPU_UNROLL
    for (int w = 0; w < 4; ++w) {
      gpu::Words<4> eight = widen_fp4<gpu::BF16>(codes.at[w]);
      GPU_UNROLL
      for (uint32_t& pair : eight.at) pair = gpu::scale_pair<gpu::BF16>(pair, factors);
      place_eight(eight, parts + 2 * w, r);
    }
  }

 private:
  gpu::Pending<gpu::Words<4>> codes_;
};

// A left operand's transpose, as a right operand.
GPU_DEVICE gpu::Operand transposed(const gpu::Operand& left) {
  gpu::Operand right;
  GPU_UNROLL
  for (int i = 0; i < 2 * gpu::kTileRows; ++i) right.at[i] = left.at[i % 2 * gpu::kTileRows + i / 2];
  return right;
}

}  // namespace attncheck::optimized
