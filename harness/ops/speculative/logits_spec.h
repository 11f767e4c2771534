// The target's logits in generated cases, with their bias and mask.
#pragma once

#include "harness/ops/speculative/rows_spec.h"

namespace attncheck {

struct LogitsSpec {
  enum class Family : uint8_t { normal, tied, sharp, shifted, banned };

  DType dtype = DType::f32;
  bool bias = false;
  DType bias_dtype = DType::f32;
  bool vocab_mask = false;
  Family family = Family::normal;

  bool operator==(const LogitsSpec&) const = default;

  static SettingRows<LogitsSpec, TargetLogits> settings();
  static LogitsSpec draw(Draw& d, const DrawContext& context);
  std::vector<LogitsSpec> shrinks() const;

  // Adds `logits`, `bias` and `vocab_mask` to the case, with every row unused until it is filled.
  TargetLogits build(Case& c, const RowsSpec& rows, int64_t nodes, const Contract& contract) const;
  void fill_row(const TargetLogits& target, int64_t request, int64_t node, KeyedRandom random,
                int64_t favourite) const;
};

}  // namespace attncheck
