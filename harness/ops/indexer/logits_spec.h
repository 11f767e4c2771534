// A case of `index_logits` before it has tensors.
#pragma once

#include "harness/ops/indexer/index_batch.h"
#include "harness/ops/indexer/index_forms.h"

namespace attncheck {

inline IndexBatchArgs requests_of_logits(const IndexLogitsArgs& a) { return {a.paged, a.tokens()}; }

// The most keys that a request has; or, in a ragged case, that a row sees.
int64_t longest_context(const IndexLogitsArgs& a);

struct IndexLogitsSpec {
  enum class Values : uint8_t { normal, offset, wide };
  enum class Weights : uint8_t { f32, bf16, none };

  uint64_t seed = 0;
  IndexBatch batch;
  DType dtype = DType::e4m3fn;  // unless `mxfp4`
  bool mxfp4 = false;
  IndexLayout layout = IndexLayout::plain;
  Weights weights_dtype = Weights::f32;
  DType out_dtype = DType::f32;
  int64_t heads = 1;
  int64_t head_dim = 32;
  bool paged = false;
  bool k_scale = true;
  bool unordered_windows = false;
  Values family = Values::normal;
  PlacementSpec placement;

  bool operator==(const IndexLogitsSpec&) const = default;

  static SettingRows<IndexLogitsSpec, IndexLogitsArgs> settings();
  static IndexLogitsSpec draw(Draw& d, const DrawContext& context);
  std::vector<IndexLogitsSpec> shrinks() const;
  Case build(const Contract& contract) const;

 private:
  IndexForm form() const { return index_form(mxfp4, layout); }
  bool has_plain_cache() const { return paged && !mxfp4 && !is_fp8(dtype); }

  // FP8 codes fill their range, as they do after `quantize`; this is what stands for 1.
  double unit() const { return !mxfp4 && is_fp8(dtype) ? 64 : 1; }

  void draw_keys(Draw& d);
  int64_t draw_options(Draw& d);
  void fill(std::span<double> row, KeyedRandom random) const;
  void store_mxfp4(const KeyPages& rows, Slot slot, KeyedRandom random) const;
  void add_key(const KeyPages& keys, Slot slot, const RequestSpec& request, int64_t j) const;
  Tensor add_unused(Case& c, const std::string& name, DType type, const Shape& shape,
                    const Contract& contract) const;
  KeyPages add_unused_mxfp4(Case& c, const std::string& name, Shape shape, const Contract& contract) const;
  KeyPages add_cache(Case& c, const Paging& paging, const Contract& contract) const;
  void add_paged_keys(Case& c, const Contract& contract) const;
  void add_ragged_keys(Case& c, const Contract& contract) const;
  void add_queries(Case& c, const Contract& contract) const;
};

}  // namespace attncheck
