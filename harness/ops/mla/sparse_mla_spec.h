// A case of sparse MLA before it has tensors: one request of dense MLA, among whose keys each query chooses.
#pragma once

#include "core/mla/mla.h"
#include "harness/ops/mla/mla_spec.h"

namespace attncheck {

struct SparseMlaSpec {
  MlaSpec dense;  // without its request, which follows from the next two
  int64_t tokens = 1;
  int64_t topk = 1;
  bool packed = false;
  bool pow2_scale = false;
  bool topk_length = false;
  bool negative_indices = false;
  bool duplicates = false;
  bool empty_rows = false;  // the last token's is

  bool operator==(const SparseMlaSpec&) const = default;

  static SettingRows<SparseMlaSpec, SparseMlaArgs> settings();
  static SparseMlaSpec draw(Draw& draw, const DrawContext& context);
  std::vector<SparseMlaSpec> shrinks() const;
  Case build(const Contract& contract) const;
  const PlacementSpec& placement() const { return dense.placement(); }

  // The entries that a list needs to show its features.
  int64_t least_listed() const { return 1 + (negative_indices ? 1 : 0) + (duplicates ? 1 : 0); }
};

}  // namespace attncheck
