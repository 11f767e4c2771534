// The arguments of `index_logits`; docs/operations/indexer.md defines it.
#pragma once

#include <optional>
#include <vector>

#include "core/attention/paging.h"
#include "core/indexer/quantize.h"

namespace attncheck {

// The keys that one row scores, which are also its valid columns.
struct KeyWindow {
  int64_t request = 0;
  int64_t begin = 0;
  int64_t end = 0;
};

// Requests whose keys are paged, and whose queries each see the keys up to their own position.
struct PagedRequests {
  Tensor cu_seqlens_q;  // [B+1]
  Paging paging;        // whose lengths count tokens
  int64_t ratio = 1;    // tokens to a key

  static PagedRequests read(const Arguments& in, int64_t pages, int64_t page_size);
  int64_t columns() const { return paging.table.shape[1] * paging.page_size; }

  // The rest read elements.
  void check_values(int64_t tokens, std::string_view holder) const;
  int64_t queries(int64_t b) const { return cu_seqlens_q.integer(b + 1) - cu_seqlens_q.integer(b); }
  int64_t keys(int64_t b) const { return paging.keys(b) / ratio; }
  std::vector<KeyWindow> windows(int64_t tokens) const;  // empty in padding, and at a negative position

  // Rejects NaN and infinity in the keys that some query sees, but for the slots in the sorted `replaced`.
  void check_keys(const KeyPages& pages, const std::vector<int64_t>& replaced = {}) const;
};

struct IndexLogitsArgs {
  Tensor q;        // [T,H,d], or u8 [T,H,d/2] for MXFP4
  Tensor weights;  // [T,H]; ones on the host, unless `has_weights`
  KeyPages keys;
  std::optional<PagedRequests> paged;
  Tensor ks;  // [T], if ragged
  Tensor ke;
  std::optional<Tensor> q_scale;  // u8 [T,H,d/32], for MXFP4
  bool has_weights = true;
  DType out_dtype = DType::f32;
  Params params;  // those that were given

  static IndexLogitsArgs read(const Tensors& inputs, const Params& params);
  void check_values() const;
  std::vector<Output> outputs() const { return {{"logits", out_dtype, {tokens(), columns()}}}; }

  int64_t tokens() const { return q.shape[0]; }
  int64_t heads() const { return q.shape[1]; }
  int64_t head_dim() const { return is_mxfp4() ? 2 * q.shape[2] : q.shape[2]; }
  bool is_mxfp4() const { return q.dtype == DType::u8; }
  KeyPages queries() const { return {q, q_scale, is_mxfp4() ? IndexForm::mxfp4 : IndexForm::rows}; }
  int64_t columns() const { return paged ? paged->columns() : keys.codes.shape[0]; }

  // These read elements.
  std::vector<KeyWindow> windows() const;
  Slot locate(int64_t request, int64_t key) const {
    return paged ? paged->paging.locate(request, key) : Slot{key, 0};
  }
};

}  // namespace attncheck
