// The generators of `write_kv_cache` and `write_mla_cache`.
#pragma once

#include "harness/generate/block_values.h"
#include "harness/ops/cache/slot_spec.h"

namespace attncheck {

struct KvCacheSpec {
  int64_t kv_heads = 1;
  int64_t head_dim = 8;
  int64_t head_dim_v = 8;
  std::optional<DType> fp8;  // the cache's type, if it is not the input's
  std::string scale = "none";
  std::string layout = "NHD";
  BlockValues values;
  SlotSpec slots;
  PlacementSpec placement;

  bool operator==(const KvCacheSpec&) const = default;

  static Settings settings();
  static KvCacheSpec draw(Draw& draw, const DrawContext& context);
  std::vector<KvCacheSpec> shrinks() const;
  Case build(const Contract& contract) const;
  SettingValues setting_values() const { return values.setting_values(placement); }
};

struct MlaCacheSpec {
  int64_t latent_dim = 512;
  int64_t rope_dim = 64;
  std::optional<DType> narrow;  // the cache's type, if it is not the input's: FP8, or u8 for a packed one
  bool scaled = false;
  bool pow2_scale = false;
  BlockValues values;
  SlotSpec slots;
  PlacementSpec placement;

  bool operator==(const MlaCacheSpec&) const = default;

  static Settings settings();
  static MlaCacheSpec draw(Draw& draw, const DrawContext& context);
  std::vector<MlaCacheSpec> shrinks() const;
  Case build(const Contract& contract) const;
  SettingValues setting_values() const { return values.setting_values(placement); }
};

}  // namespace attncheck
