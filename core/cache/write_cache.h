// The arguments of `write_kv_cache` and `write_mla_cache`; docs/operations/cache.md defines them.
#pragma once

#include "core/cache/entry_scaling.h"
#include "core/cache/kv_format.h"
#include "core/cache/slots.h"

namespace attncheck {

// The rule of a format that has scales, with these types of code and of scale.
BlockScaling scaling_of(KvFormat format, DType codes, DType scales, float tensor_scale = 1);

// Rows that go to their slots: as copies, as FP8 after a division by `scale`, or in blocks with their own
// scales.
struct CachePart {
  Tensor rows;  // [T,heads,width]
  KvCache cache;
  std::optional<Tensor> scale;  // [heads]

  int64_t heads() const { return rows.shape[1]; }
  int64_t width() const { return rows.shape[2]; }
  int64_t page_size() const { return cache.page_size(); }
  DType code_type() const { return cache.codes.given.dtype; }

  // Of a cache with its own scales. Only the second has the head's `scale` in it.
  BlockScaling scaling() const;
  BlockScaling scaling(int64_t head) const;

  float scale_of(int64_t head) const { return scale ? static_cast<float>(scale->real(head)) : 1; }
};

struct WriteKvCacheArgs {
  CachePart k;
  CachePart v;
  SlotMapping mapping;
  Params params;  // with defaults filled in

  static WriteKvCacheArgs read(const Tensors& inputs, const Params& params);
  void check_values() const;
  std::vector<Output> outputs() const;

  const KvForm& form() const { return k.cache.form; }
  int64_t page_size() const { return k.page_size(); }
};

struct WriteMlaCacheArgs {
  Tensor latent;                   // [T,C]
  Tensor k_rope;                   // [T,R]
  Tensor kv_cache;                 // [pages,P,C+R], or u8 [pages,P,bytes of a packed entry]
  std::optional<Tensor> kv_scale;  // [1]
  SlotMapping mapping;
  CacheFormat format = CacheFormat::v32;
  BlockScaling scaling;  // of a packed cache
  Params params;

  static WriteMlaCacheArgs read(const Tensors& inputs, const Params& params);
  void check_values() const;
  std::vector<Output> outputs() const { return {{"kv_cache", kv_cache.dtype, kv_cache.shape}}; }

  bool packed() const { return kv_cache.dtype == DType::u8; }
  PackedEntry entry() const { return {latent.shape[1], k_rope.shape[1], format}; }
  int64_t page_size() const { return kv_cache.shape[1]; }

  // Of a cache that is not packed: one head of C numbers, and one of R.
  std::vector<CachePart> parts() const;
};

}  // namespace attncheck
