// The arguments of `block_scores`; docs/operations/compressed.md defines it.
#pragma once

#include "core/indexer/index_logits.h"

namespace attncheck {

struct BlockScoresArgs {
  Tensor q;        // [T,Hk,d]
  Tensor k_cache;  // [pages,P,d]
  PagedRequests requests;
  int64_t block = 1;  // G
  double scale = 1;
  int64_t first_blocks = 0;
  int64_t local_blocks = 0;
  Params params;  // with defaults filled in

  static BlockScoresArgs read(const Tensors& inputs, const Params& params);
  void check_values() const;
  std::vector<Output> outputs() const { return {{"scores", DType::f32, {tokens(), heads(), columns()}}}; }

  int64_t tokens() const { return q.shape[0]; }
  int64_t heads() const { return q.shape[1]; }
  int64_t head_dim() const { return q.shape[2]; }
  int64_t columns() const { return ceil_div(requests.columns(), block); }

  // For a row that sees so many keys.
  int64_t valid_columns(int64_t keys) const { return ceil_div(keys, block); }
  bool is_forced(int64_t column, int64_t keys) const {
    return column < first_blocks || column >= valid_columns(keys) - local_blocks;
  }

  // These read elements.
  std::vector<KeyWindow> windows() const { return requests.windows(tokens()); }
  const std::byte* key(int64_t request, int64_t j) const {
    const Slot slot = requests.paging.locate(request, j);
    return k_cache.at(slot.page, slot.offset);
  }
};

}  // namespace attncheck
