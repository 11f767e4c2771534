// The arguments of `dcp_attention`; docs/operations/attention.md defines it.
#pragma once

#include "core/attention/attention.h"

namespace attncheck {

inline const Names kDcpInputs{"q",           "cu_seqlens_q", "k",     "v",           "k_cache", "v_cache",
                              "block_table", "context_lens", "sinks", "alibi_slopes"};

inline constexpr int64_t kMostRanks = 1024;

struct DcpArgs {
  AttentionArgs fresh;  // causal attention over the new tokens alone; its `params` are this operation's
  std::vector<Tensor> k_shards;  // N of [pages,P,Hk,D]
  std::vector<Tensor> v_shards;  // N of [pages,P,Hk,Dv]
  Paging context;                // an entry of the table stands for N * P context tokens, P on each rank
  int64_t interleave = 1;

  // Checks names, types and shapes. Reads no elements.
  static DcpArgs read(const Tensors& inputs, const Params& params);
  void check_values() const;
  std::vector<Output> outputs() const;

  int64_t ranks() const { return std::ssize(k_shards); }
  int64_t page_size() const { return k_shards[0].shape[1]; }

  // The rest reads elements. whole() is the causal attention that it equals, with lengths but no keys:
  // locate() finds those.
  AttentionArgs whole() const;
  KeyPlace locate(int64_t request, int64_t key) const;
};

}  // namespace attncheck
