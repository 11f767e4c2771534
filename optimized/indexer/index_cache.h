// The index cache as a kernel writes it: a page holds all of its codes, and then its scales.
#pragma once

#include "core/indexer/index_cache.h"
#include "optimized/common/store_codes.h"

namespace attncheck::optimized {

// On a shuffled page, code c of key i is at shuffled_key(i) + shuffled_code(c).
GPU_DEVICE int64_t shuffled_key(int64_t i, int head_dim) {
  return (i - i % kShuffleTile) * head_dim + i % kShuffleTile * kShuffleTile;
}
GPU_DEVICE int shuffled_code(int c) {
  constexpr int kTile = kShuffleTile;
  return (c - c % kTile) * kTile + c % kTile;
}

// Stores the codes of eight numbers at byte `at`: two words of FP8, or one of e2m1. An MXFP4 page has 17
// bytes for each 32 numbers, so it may start anywhere.
struct CodeBytes {
  ByteRows rows;
  bool fp4 = false;
  bool in_words = true;

  CodeBytes() = default;
  CodeBytes(const Tensor& bytes, bool of_fp4) : fp4(of_fp4) {
    const auto address_bits =
        static_cast<int64_t>(reinterpret_cast<uintptr_t>(bytes.data)) | bytes.strides[0];
    in_words = !fp4 || address_bits % 4 == 0 || bytes.strides[1] != 1;
    if (in_words) {
      rows = ByteRows(bytes);
    } else {
      rows.table = Table<std::byte>(bytes);
    }
  }

  GPU_DEVICE void store(int64_t row, int64_t at, gpu::Words<2> codes) const {
    if (!fp4) {
      rows.store(row, at, codes);
    } else if (in_words) {
      rows.table.data.store(row + at, codes.at[0]);
    } else {
      GPU_UNROLL
      for (int i = 0; i < 4; ++i)
        rows.table.data.store(row + at + i, static_cast<uint8_t>(codes.at[0] >> (8 * i)));
    }
  }
};

struct IndexCacheWriter {
  CodeBytes pages;
  Slots slots;
  int head_dim = 0;
  bool shuffled = false;

  IndexCacheWriter() = default;
  IndexCacheWriter(const IndexCache& cache, const SlotMapping& mapping)
      : pages(cache.bytes, cache.form == IndexForm::mxfp4),
        slots(mapping, cache.page_size),
        head_dim(static_cast<int>(cache.head_dim)),
        shuffled(cache.form == IndexForm::shuffled) {}

  // Of the key's eight numbers from `column` on. Those of e2m1 fill only the first word.
  GPU_DEVICE void store_codes(Slots::Place place, int column, gpu::Words<2> codes) const {
    const int64_t number = shuffled ? shuffled_key(place.offset, head_dim) + shuffled_code(column)
                                    : place.offset * head_dim + column;
    pages.store(page(place), pages.fp4 ? number / 2 : number, codes);
  }

  // An FP8 key has one block. An MXFP4 scale is a normal power of two.
  GPU_DEVICE void store_scale(Slots::Place place, float scale, int block = 0) const {
    const gpu::Global<std::byte>& bytes = pages.rows.table.data;
    const int64_t numbers = slots.page_size * head_dim;
    if (pages.fp4) {
      bytes.store(page(place) + numbers / 2 + place.offset * (head_dim / kMxfp4Block) + block,
                  static_cast<uint8_t>(gpu::bit_cast<uint32_t>(scale) >> 23U));
    } else {
      bytes.store(page(place) + numbers + place.offset * IndexCache::kScaleBytes, scale);
    }
  }

 private:
  GPU_DEVICE int64_t page(Slots::Place place) const { return pages.rows.table.offset(place.page); }
};

}  // namespace attncheck::optimized
