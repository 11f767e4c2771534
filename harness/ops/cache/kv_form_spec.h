// The part of `write_kv_cache`'s spec that says how the caches are stored, beyond NHD and HND.
//
// Each setting here is opt-in. A new choice of `layout` or `kv_dtype` would reach contracts that never asked.
#pragma once

#include "core/cache/kv_format.h"
#include "harness/generate/setting_rows.h"

namespace attncheck {

struct KvFormSpec {
  enum class CacheLayout : uint8_t { none, striped, shuffled };

  KvFormat format = KvFormat::plain;
  DType code_type = DType::i8;  // these two, if the format has scales
  DType scale_type = DType::f32;
  bool swizzle_v = false;
  CacheLayout cache_layout = CacheLayout::none;

  bool operator==(const KvFormSpec&) const = default;

  static SettingRows<KvFormSpec, KvCache> settings();  // read from either cache
  static KvFormSpec draw(Draw& draw, const DrawContext& context);
  std::vector<KvFormSpec> shrinks() const;

  bool has_scales() const { return format != KvFormat::plain; }
  bool has_stripes() const { return cache_layout != CacheLayout::none; }
  KvForm form(bool heads_first) const;
  Params params(bool heads_first, const Contract& contract) const;

  // What must divide the page size and a head size, if the codes are of this type.
  int64_t page_unit(DType codes) const;
  int64_t head_unit(KvPart part, DType codes) const;
};

}  // namespace attncheck
