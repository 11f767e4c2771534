// The generators of `write_kv_cache` and `write_mla_cache`.
#pragma once

#include "harness/attention/slot_spec.h"
#include "harness/block_values.h"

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

  static Knobs knobs();
  static KvCacheSpec draw(Draw& draw, const GeneratorSettings& settings);
  std::vector<KvCacheSpec> shrinks() const;
  Case build(const Contract& contract) const;
  Traits traits() const { return values.traits(placement); }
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

  static Knobs knobs();
  static MlaCacheSpec draw(Draw& draw, const GeneratorSettings& settings);
  std::vector<MlaCacheSpec> shrinks() const;
  Case build(const Contract& contract) const;
  Traits traits() const { return values.traits(placement); }
};

}  // namespace attncheck
