// The arguments of `cascade_attention`, and an engine's rule for choosing it.
// docs/operations/attention.md defines both.
#pragma once

#include "core/attention/attention.h"

namespace attncheck {

inline const Names kCascadeInputs{"q",        "cu_seqlens_q", "k_cache",   "v_cache",   "block_table",
                                  "seq_lens", "q_descale",    "k_descale", "v_descale", "sinks"};

struct CascadeArgs {
  AttentionArgs whole;  // the causal attention that it equals; its `params` are this operation's
  int64_t common_prefix_len = 0;

  // Checks names, types and shapes. Reads no elements.
  static CascadeArgs read(const Tensors& inputs, const Params& params);
  void check_values() const;
  std::vector<Output> outputs() const { return whole.outputs(); }

  int64_t prefix_pages() const { return common_prefix_len / whole.paging.page_size; }
};

struct CascadeQuestion {
  int64_t common_prefix_len = 0;
  std::vector<int64_t> query_lens;  // [B]
  int64_t heads = 1;
  int64_t kv_heads = 1;
  int64_t multiprocessors = 1;
  bool alibi = false;
  bool sliding_window = false;
  bool local_attention = false;
  bool context_parallel = false;
};

// Whether cascade attention should be faster than plain attention on this batch. Rejects impossible sizes.
bool use_cascade(const CascadeQuestion& batch);

}  // namespace attncheck
