// The arguments of `write_kv_cache` and `write_mla_cache`; docs/operations/cache.md defines them.
#pragma once

#include "core/block_scaling.h"
#include "core/cache/packed_entry.h"
#include "core/cache/slots.h"

namespace attncheck {

// Rows that are copied to their slots, or divided by a scale and stored as FP8.
struct CachePart {
  Tensor rows;                  // [T,heads,width]
  Tensor cache;                 // [pages,P,heads,width], whatever the layout
  std::optional<Tensor> scale;  // [heads]

  int64_t heads() const { return rows.shape[1]; }
  int64_t width() const { return rows.shape[2]; }
  int64_t page_size() const { return cache.shape[1]; }
};

struct WriteKvCacheArgs {
  CachePart k;
  CachePart v;
  SlotMapping mapping;
  bool heads_first = false;  // the layout is HND
  Params params;             // with defaults filled in

  static WriteKvCacheArgs read(const Tensors& inputs, const Params& params);
  void check_values() const;
  std::vector<Output> outputs() const;
};

struct WriteMlaCacheArgs {
  Tensor latent;                   // [T,C]
  Tensor k_rope;                   // [T,R]
  Tensor kv_cache;                 // [pages,P,C+R], or u8 [pages,P,bytes of a packed entry]
  std::optional<Tensor> kv_scale;  // [1]
  SlotMapping mapping;
  BlockScaling scaling;  // of a packed cache
  Params params;

  static WriteMlaCacheArgs read(const Tensors& inputs, const Params& params);
  void check_values() const;
  std::vector<Output> outputs() const { return {{"kv_cache", kv_cache.dtype, kv_cache.shape}}; }

  bool packed() const { return kv_cache.dtype == DType::u8; }
  PackedEntry entry() const { return {latent.shape[1], k_rope.shape[1]}; }
  int64_t page_size() const { return kv_cache.shape[1]; }

  // Of a cache that is not packed: one head of C numbers, and one of R.
  std::vector<CachePart> parts() const;
};

}  // namespace attncheck
