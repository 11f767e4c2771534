// The arguments of `quantize` and `write_index_cache`; docs/operations/indexer.md defines them.
#pragma once

#include "core/block_scaling.h"
#include "core/cache/slots.h"

namespace attncheck {

inline constexpr int64_t kWidestRow = int64_t{1} << 20;  // of x, and of the inputs of a projection

struct QuantizeArgs {
  Tensor x;  // [T,n]
  BlockScaling scaling;
  int64_t block = 0;
  Params params;  // with defaults filled in

  static QuantizeArgs read(const Tensors& inputs, const Params& params);
  void check_values() const { expect_finite(x); }
  std::vector<Output> outputs() const;

  int64_t tokens() const { return x.shape[0]; }
  int64_t blocks() const { return x.shape[1] / block; }
};

// A page holds all of its P*d codes, and then its P fp32 scales.
struct IndexCache {
  static constexpr int64_t kScaleBytes = 4;

  Tensor bytes;  // u8 [pages,P*(d+4)]
  int64_t head_dim = 0;
  int64_t page_size = 0;

  static IndexCache read(const Arguments& in, int64_t head_dim);  // the input `cache`
  IndexCache in(const Tensor& other_bytes) const { return {other_bytes, head_dim, page_size}; }

  // The rest is for the host, where a page's bytes are contiguous. A scale need not be aligned.
  std::byte* codes_at(int64_t slot) const { return bytes.at(slot / page_size, slot % page_size * head_dim); }
  std::byte* scale_at(int64_t slot) const {
    return bytes.at(slot / page_size, page_size * head_dim + slot % page_size * kScaleBytes);
  }
  Tensor code_bytes() const;   // u8 [pages,P,d]
  Tensor scale_bytes() const;  // u8 [pages,P,4]
};

struct WriteIndexCacheArgs {
  Tensor k;  // [T,d]
  SlotMapping mapping;
  IndexCache cache;
  BlockScaling scaling;
  Params params;

  static WriteIndexCacheArgs read(const Tensors& inputs, const Params& params);
  void check_values() const;
  std::vector<Output> outputs() const { return {{"cache", DType::u8, cache.bytes.shape}}; }
};

}  // namespace attncheck
