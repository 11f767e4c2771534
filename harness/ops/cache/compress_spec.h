// The generated cases of `compress_kv`.
#pragma once

#include "core/cache/compress_kv.h"
#include "harness/generate/placement_spec.h"
#include "harness/generate/requests.h"

namespace attncheck {

Requests requests_of(const CompressKvArgs& args);

struct CompressKvSpec {
  enum class Family : uint8_t {
    normal,
    peaked,  // scores lie far apart and far from 0, so that exp overflows or underflows without the maximum
    tiny,    // the mean square of an entry is near eps
    wide,    // each 16 channels have a size of their own, down to the scales' floors; some groups are zeros
  };

  // The values of the setting `cache_format`.
  enum class Store : uint8_t { none, bf16, v4, v41, v41_fp4, e4m3fn, e4m3fnuz, mxfp4 };
  static inline const Names kStoreNames{"none",    "bf16",   "v4",       "v41",
                                        "v41_fp4", "e4m3fn", "e4m3fnuz", "mxfp4"};

  uint64_t seed = 0;
  Requests requests;
  DType dtype = DType::bf16;
  DType out_dtype = DType::bf16;
  int64_t head_dim = 8;
  int64_t ratio = 1;
  bool overlap = false;
  bool scores = false;
  bool score_bias = false;
  bool norm_weight = false;
  int64_t rope_dim = 0;
  bool hadamard = false;
  double eps = CompressKvArgs::kDefaultEps;
  DType bias_dtype = DType::f32;
  DType norm_dtype = DType::f32;
  DType cos_sin_dtype = DType::f32;
  Family family = Family::normal;

  int64_t page_size = 1;
  bool ring = false;             // a request's table repeats as few pages as hold its live tokens
  bool rejected_drafts = false;  // the new tokens' rows, and the next few, hold other tokens
  bool padding = false;
  DType index_dtype = DType::i32;

  Store store = Store::none;
  bool pow2_scale = false;
  int64_t cache_page_size = 1;
  bool skipped_slots = false;  // some closing tokens have negative slots
  bool extra_rows = false;     // slot_mapping ends before the padding
  int64_t reserved_slot = -1;
  PlacementSpec placement;

  bool operator==(const CompressKvSpec&) const = default;

  static SettingRows<CompressKvSpec, CompressKvArgs> settings();
  static CompressKvSpec draw(Draw& d, const DrawContext& context);
  std::vector<CompressKvSpec> shrinks() const;
  Case build(const Contract& contract) const;

  int64_t width() const { return overlap ? 2 * head_dim : head_dim; }
  const std::string& store_name() const { return kStoreNames[static_cast<size_t>(store)]; }
  bool has_valid_widths() const;
};

}  // namespace attncheck
