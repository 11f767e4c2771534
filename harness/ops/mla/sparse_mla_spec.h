// A case of sparse MLA before it has tensors: one request of dense MLA, among whose keys each query chooses.
// A second cache comes from a second request.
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
  CacheFormat cache_format = CacheFormat::v32;

  // The second cache. Its format, its k and its page size are the first one's, unless they are set here.
  bool extra_cache = false;
  std::string extra_format = "same";
  int64_t extra_topk = -1;
  int64_t extra_page_size = 0;
  bool extra_length = false;

  bool operator==(const SparseMlaSpec&) const = default;

  static SettingRows<SparseMlaSpec, SparseMlaArgs> settings();
  static SparseMlaSpec draw(Draw& draw, const DrawContext& context);
  std::vector<SparseMlaSpec> shrinks() const;
  Case build(const Contract& contract) const;
  const PlacementSpec& placement() const { return dense.placement(); }

  // Of a case with one cache, which is like this one's second.
  SparseMlaSpec extra() const;

  // Whether some cache's format sets C and R.
  bool has_fixed_widths() const {
    return cache_format != CacheFormat::v32 || (extra_cache && extra().cache_format != CacheFormat::v32);
  }

  // The entries that a list needs to show its features.
  int64_t least_listed() const { return 1 + (negative_indices ? 1 : 0) + (duplicates ? 1 : 0); }
  bool may_have_empty_list() const { return topk == 0 || topk_length || negative_indices; }
};

}  // namespace attncheck
