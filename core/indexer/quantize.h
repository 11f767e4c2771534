// The arguments of `quantize` and `write_index_cache`; docs/operations/indexer.md defines them.
#pragma once

#include "core/block_scaling.h"
#include "core/cache/slots.h"
#include "core/indexer/index_cache.h"

namespace attncheck {

inline constexpr int64_t kWidestRow = int64_t{1} << 20;  // of x, and of the inputs of a projection

// Of the indexer's rules, only MXFP4's keeps its codes in bytes of no type.
constexpr bool is_mxfp4(const BlockScaling& scaling) { return scaling.format == DType::u8; }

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
