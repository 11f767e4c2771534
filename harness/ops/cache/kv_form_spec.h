// The part of a spec that says how paged caches of keys and values are stored, beyond NHD and HND.
//
// Each setting here is opt-in. A new choice of `layout` or `kv_dtype` would reach contracts that never asked.
#pragma once

#include "core/cache/kv_format.h"
#include "harness/generate/setting_rows.h"

namespace attncheck {

struct KvFormSpec {
  // The parameter kv_format, with the types that it leaves open. "token" has FP8 codes, and "q8_0" f16
  // scales.
  enum class Kind : uint8_t { plain, token, token_i8, q8_0, q8_0_f32, nvfp4 };
  enum class Stripes : uint8_t { none, striped, shuffled };

  Kind format = Kind::plain;
  Stripes stripes = Stripes::none;
  bool swizzle_v = false;

  bool operator==(const KvFormSpec&) const = default;

  static SettingRows<KvFormSpec, KvCache> settings();  // read from either cache
  static KvFormSpec draw(Draw& draw);
  std::vector<KvFormSpec> shrinks() const;

  KvForm form(bool heads_first) const;
  Params params(bool heads_first, const Contract& contract) const;

  std::optional<DType> code_type() const;  // unless the setting kv_dtype chooses it
  DType scale_type() const;

  // What must divide the page size and a head size, if the codes are of this type.
  int64_t page_unit(DType codes) const;
  int64_t head_unit(KvPart part, DType codes) const;
};

}  // namespace attncheck
