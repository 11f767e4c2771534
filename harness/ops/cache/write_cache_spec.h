// The generators of `write_kv_cache` and `write_mla_cache`.
#pragma once

#include "core/cache/write_cache.h"
#include "harness/generate/block_values.h"
#include "harness/ops/cache/kv_form_spec.h"
#include "harness/ops/cache/slot_spec.h"

namespace attncheck {

SlotArgs slots_of(const WriteKvCacheArgs& args);
SlotArgs slots_of(const WriteMlaCacheArgs& args);

// The value of the setting kv_dtype.
std::string cache_type_of(const Tensor& cache);

struct KvCacheSpec {
  enum class Scale : uint8_t { none, tensor, head };
  enum class Layout : uint8_t { tokens_first, heads_first };

  int64_t kv_heads = 1;
  int64_t head_dim = 8;
  int64_t head_dim_v = 8;
  std::optional<DType> fp8;  // a plain cache's type, if it is not the input's
  Scale scale = Scale::none;
  Layout layout = Layout::tokens_first;
  KvFormSpec form;
  BlockValues values;
  SlotSpec slots;
  PlacementSpec placement;

  bool operator==(const KvCacheSpec&) const = default;

  static SettingRows<KvCacheSpec, WriteKvCacheArgs> settings();
  static KvCacheSpec draw(Draw& draw, const DrawContext& context);
  std::vector<KvCacheSpec> shrinks() const;
  Case build(const Contract& contract) const;

 private:
  DType code_type() const { return form.has_scales() ? form.code_type : fp8.value_or(values.dtype); }
  void draw_head_dims(Draw& draw);
  bool fits_form() const;
  void add_part(Case& c, KvPart part, const Contract& contract) const;
};

struct MlaCacheSpec {
  int64_t latent_dim = 512;
  int64_t rope_dim = 64;
  std::optional<DType> narrow;  // the cache's type, if it is not the input's: FP8, or u8 for a packed one
  bool scaled = false;
  bool pow2_scale = false;
  CacheFormat format = CacheFormat::v32;
  BlockValues values;
  SlotSpec slots;
  PlacementSpec placement;

  bool operator==(const MlaCacheSpec&) const = default;

  static SettingRows<MlaCacheSpec, WriteMlaCacheArgs> settings();
  static MlaCacheSpec draw(Draw& draw, const DrawContext& context);
  std::vector<MlaCacheSpec> shrinks() const;
  Case build(const Contract& contract) const;
};

}  // namespace attncheck
