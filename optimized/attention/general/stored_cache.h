// The keys or the values as they are stored, in any `kv_format` and `layout`. Offsets are in bytes.
#pragma once

#include "core/cache/kv_format.h"
#include "optimized/attention/batch.h"

namespace attncheck::optimized {

inline constexpr int kUnitBytes = 16;  // a thread moves this much of a row at a time

// A SplitAxis on the device.
struct StoredAxis {
  Divisor run;
  int64_t stride = 0;
  int64_t run_stride = 0;

  StoredAxis() = default;
  StoredAxis(const SplitAxis& axis, DType dtype)
      : run(axis.is_split() ? axis.run : axis.size),
        stride(axis.size > 1 ? axis.stride * size_of(dtype) : 0),
        run_stride(axis.is_split() ? axis.run_stride * size_of(dtype) : 0) {}

  GPU_DEVICE int64_t offset(int i) const { return run.quotient(i) * run_stride + run.remainder(i) * stride; }
};

// A row of codes or of scales for each key and KV head.
struct StoredRows {
  gpu::Global<std::byte> data;
  int64_t page_stride = 0;
  int64_t head_stride = 0;
  StoredAxis token;
  DType dtype = DType::f32;

  StoredRows() = default;
  explicit StoredRows(const KvTensor& tensor)
      : data(global_view<std::byte>(tensor.given)),
        page_stride(tensor.given.shape[0] > 1 ? tensor.page_stride * size_of(tensor.given.dtype) : 0),
        head_stride(tensor.heads > 1 ? tensor.head_stride * size_of(tensor.given.dtype) : 0),
        token(tensor.token, tensor.given.dtype),
        dtype(tensor.given.dtype) {}

  GPU_DEVICE int64_t offset(KeyPlace place, int kv_head) const {
    return place.slot < 0 ? kNoRow
                          : place.page * page_stride + token.offset(place.slot) + kv_head * head_stride;
  }
};

// A row is a run of units, which the striped and shuffled layouts set apart. A unit is loaded in one piece if
// its bytes are neighbours and aligned. Otherwise it is gathered from words, or from single elements.
struct StoredCodes {
  StoredRows rows;
  int64_t unit_stride = 0;
  int64_t piece_stride = 0;
  int piece_bytes = kUnitBytes;
  int bytes = 0;  // in a row
  int width = 0;  // numbers in a row

  explicit StoredCodes(const KvCache& cache) : rows(cache.codes), width(static_cast<int>(cache.width())) {
    const SplitAxis& column = cache.codes.column;
    const int64_t size = size_of(rows.dtype);
    bytes = static_cast<int>(column.size * size);
    unit_stride = column.is_split() ? column.run_stride * size : column.stride * kUnitBytes;
    const int64_t address_bits = static_cast<int64_t>(reinterpret_cast<uintptr_t>(cache.codes.given.data)) |
                                 rows.page_stride | rows.head_stride | rows.token.stride |
                                 rows.token.run_stride | unit_stride | bytes;
    if (column.stride != 1 || address_bits % 4 != 0) {
      piece_bytes = static_cast<int>(size);
      piece_stride = column.stride * size;
    } else if (address_bits % kUnitBytes != 0) {
      piece_bytes = 4;
      piece_stride = 4;
    }
  }

  GPU_DEVICE bool has_whole_units() const { return piece_bytes == kUnitBytes; }

  // The base-2 logarithm of the chunks of eight numbers that a unit holds. The type u8 holds e2m1.
  GPU_DEVICE int chunk_bits() const {
    return rows.dtype == DType::f16 || rows.dtype == DType::bf16 ? 0 : rows.dtype == DType::u8 ? 2 : 1;
  }
};

struct StoredScales {
  StoredRows rows;
  StoredAxis column;
  int columns = 0;      // in a row; 0 in a plain cache
  int column_bits = 0;  // their base-2 logarithm, rounded up
  int tile_bits = 0;    // likewise, of the tiles of 16 channels that share a scale

  explicit StoredScales(const KvCache& cache) {
    if (!cache.scales) return;
    const auto bits_for = [](int64_t count) { return std::countr_zero(std::bit_ceil<uint64_t>(count)); };
    rows = StoredRows(*cache.scales);
    column = StoredAxis(cache.scales->column, rows.dtype);
    columns = static_cast<int>(cache.width() / cache.block());
    column_bits = bits_for(columns);
    tile_bits = bits_for(ceil_div(cache.block(), gpu::kTile));
  }

  GPU_DEVICE bool present() const { return columns > 0; }
};

struct StoredCache {
  StoredCodes codes;
  StoredScales scales;

  explicit StoredCache(const KvCache& cache) : codes(cache), scales(cache) {}
};

}  // namespace attncheck::optimized
