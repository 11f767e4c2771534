// How `write_kv_cache` stores K or V in a cache with stripes, and in one that holds its own scales.
#pragma once

#include "core/cache/write_cache.h"
#include "optimized/common/divisor.h"
#include "optimized/common/store_codes.h"

namespace attncheck::optimized {

// A KvTensor, with offsets in bytes.
class SlotElements {
 public:
  gpu::Global<std::byte> data;

  explicit SlotElements(const KvTensor& tensor)
      : data(global_view<std::byte>(tensor.given)),
        page_stride_(tensor.page_stride * size_of(tensor.given.dtype)),
        head_stride_(tensor.head_stride * size_of(tensor.given.dtype)),
        token_(tensor.token, size_of(tensor.given.dtype)),
        column_(tensor.column, size_of(tensor.given.dtype)) {}

  GPU_DEVICE int64_t head(Slots::Place place, int index) const {
    return place.page * page_stride_ + token_.offset(static_cast<int>(place.offset)) + index * head_stride_;
  }
  GPU_DEVICE int64_t column(int index) const { return column_.offset(index); }

 private:
  struct Runs {
    Divisor run;
    int64_t stride;
    int64_t run_stride;

    Runs(const SplitAxis& axis, int64_t size)
        : run(axis.run), stride(axis.stride * size), run_stride(axis.run_stride * size) {}

    GPU_DEVICE int64_t offset(int i) const {
      return run.quotient(i) * run_stride + run.remainder(i) * stride;
    }
  };

  int64_t page_stride_;
  int64_t head_stride_;
  Runs token_;
  Runs column_;
};

// A stripe of keys is stored whole if it is aligned. A token's values lie apart, and go one by one.
struct StripedPart {
  static constexpr const char* kName = "write_striped_cache";

  Rows rows;  // [T,heads,width]
  SlotElements cache;
  Reals scale;
  int64_t chunks;  // of one token
  int size;        // of the cache's elements
  bool whole_stripes;

  explicit StripedPart(const CachePart& part)
      : rows(rows_of(part.rows)),
        cache(part.cache.codes),
        scale(part.scale),
        chunks(part.heads() * part.width() / kChunk),
        size(static_cast<int>(size_of(part.code_type()))),
        whole_stripes(has_aligned_stripes(part.cache.codes)) {}

  GPU_DEVICE void write(int64_t token, int chunk, Slots::Place place, const Fp8Encoder& encode) const {
    const int head = chunk * kChunk / rows.width;
    const int column = chunk * kChunk % rows.width;
    const int64_t from = rows.offset(token, head);
    const int64_t to = cache.head(place, head);
    if (size == 1) {
      float values[kChunk];
      rows.load_chunk(from, column, values);
      store<uint8_t>(to, column, encode(values, scale.value_or(1, head)));
    } else if (size == 2) {
      store<uint16_t>(to, column, rows.data.load<gpu::Words<4>>(from + 2 * column));
    } else {
      for (int c = column; c < column + kChunk; c += 4)
        store<uint32_t>(to, c, rows.data.load<gpu::Words<4>>(from + 4 * c));
    }
  }

 private:
  static bool has_aligned_stripes(const KvTensor& codes) {
    const int64_t stripe = stripe_of(codes.given.dtype);
    const int64_t strides = codes.page_stride | codes.head_stride | codes.token.stride |
                            codes.token.run_stride | codes.column.run_stride;
    return codes.column.stride == 1 && codes.column.run % stripe == 0 && strides % stripe == 0 &&
           reinterpret_cast<uintptr_t>(codes.given.data) % 16 == 0;
  }

  template <class Element, class Words>
  GPU_DEVICE void store(int64_t to, int column, Words words) const {
    if (whole_stripes) {
      cache.data.store(to + cache.column(column), words);
      return;
    }
    constexpr int kInWord = 4 / sizeof(Element);
    constexpr int kCount = sizeof(Words) / sizeof(Element);
    GPU_UNROLL
    for (int i = 0; i < kCount; ++i) {
      cache.data.store(to + cache.column(column + i),
                       static_cast<Element>(words.at[i / kInWord] >> (i % kInWord * (32 / kInWord))));
    }
  }
};

struct ScaledPart {
  Rows rows;       // [T,heads,width]
  ByteRows codes;  // [pages,P,heads,bytes]
  SlotElements scales;
  Reals tensor_scale;
  LaneGroup group;
  int heads;
  int blocks;  // of one head
  int block;   // its numbers
  int block_bytes;
  int code_bytes;

  explicit ScaledPart(const CachePart& part)
      : rows(rows_of(part.rows)),
        codes(by_token(part.cache)),
        scales(*part.cache.scales),
        tensor_scale(part.scale),
        group(part.cache.block()),
        heads(static_cast<int>(part.heads())),
        blocks(static_cast<int>(part.width() / part.cache.block())),
        block(static_cast<int>(part.cache.block())),
        block_bytes(static_cast<int>(block * size_of(part.rows.dtype))),
        code_bytes(static_cast<int>(part.scaling().code_bytes(block))) {}

  gpu::Grid grid(int64_t tokens) const { return group.grid(tokens * heads * blocks); }

  GPU_DEVICE void write(const Slots& slots, const Quantizer& quantizer) const {
    const int64_t token = group.row() / (heads * blocks);
    const auto in_token = static_cast<int>(group.row() % (heads * blocks));
    const int head = in_token / blocks;
    const int b = in_token % blocks;
    const Slots::Place place = slots(token);
    const float scale = quantizer.block(
        group, rows, rows.offset(token, head) + b * block_bytes, place.page >= 0 ? block : 0, codes,
        codes.table.offset(place.page, place.offset, head), b * code_bytes, tensor_scale.value_or(1, head));
    if (place.page >= 0 && group.column() == 0)
      quantizer.store_scale(scales.data, scales.head(place, head) + scales.column(b), scale);
  }

 private:
  static Tensor by_token(const KvCache& cache) {
    return cache.form.layout == KvLayout::hnd ? cache.codes.given.transposed(1, 2) : cache.codes.given;
  }
};

}  // namespace attncheck::optimized
