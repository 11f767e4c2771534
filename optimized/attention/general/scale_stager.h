// Moves a tile's scales into shared memory, as fp32.
#pragma once

#include "optimized/attention/general/stored_cache.h"

namespace attncheck::optimized {

// The scales of one entry after another. A gap follows every 32, so that a warp that reads one column of
// several entries meets no bank conflict.
struct SharedScales {
  static constexpr int floats_for(int count) { return count + count / 32; }

  gpu::Shared<float> base;

  GPU_DEVICE void store(int index, float scale) const { base.store(index + (index >> 5), scale); }
  GPU_DEVICE float load(int index) const { return base.load(index + (index >> 5)); }
};

// It works in two steps, as RowStager does. Neighbouring threads load neighbouring scales, of up to kMost.
template <int kMost, int kThreads>
class ScaleStager {
  static constexpr int kTurns = kMost / kThreads;

 public:
  // locate(e) gives the offset of entry e's scales, or kNoRow for zeros.
  template <class Locate>
  GPU_DEVICE void start(const StoredScales& source, int entries, Locate locate) {
    if (!source.present()) return;
    const int column = gpu::thread_id() & ((1 << source.column_bits) - 1);
    const int64_t column_offset = source.column.offset(column);
    GPU_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      const int entry = index_of(turn) >> source.column_bits;
      const int64_t row = entry < entries && column < source.columns ? locate(entry) : kNoRow;
      if (row != kNoRow) bits_[turn] = load_bits(source.rows, row + column_offset);
    }
  }

  GPU_DEVICE void finish(SharedScales target, const StoredScales& source, int entries) const {
    if (!source.present()) return;
    GPU_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      if (index_of(turn) >> source.column_bits < entries)
        target.store(index_of(turn), decode(bits_[turn], source.rows.dtype));
    }
  }

 private:
  static GPU_DEVICE int index_of(int turn) { return gpu::thread_id() + turn * kThreads; }

  static GPU_DEVICE uint32_t load_bits(const StoredRows& rows, int64_t at) {
    if (rows.dtype == DType::f32) return rows.data.load<uint32_t>(at);
    if (rows.dtype == DType::f16) return rows.data.load<uint16_t>(at);
    return rows.data.load<uint8_t>(at);
  }

  static GPU_DEVICE float decode(uint32_t bits, DType dtype) {
    if (dtype == DType::f32) return gpu::bit_cast<float>(bits);
    if (dtype == DType::f16) return widen(static_cast<uint16_t>(bits), DType::f16);
    return Fp8Decoder(DType::e4m3fn)(bits);
  }

  uint32_t bits_[kTurns] = {};
};

}  // namespace attncheck::optimized
