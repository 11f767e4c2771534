// The arguments of `kv_indices` and `draft_kv_indices`; docs/operations/cache.md defines them.
#pragma once

#include "core/arguments.h"

namespace attncheck {

// Where each request's slots are listed.
struct RequestTable {
  Tensor req_to_token;      // [rows,context]
  Tensor req_pool_indices;  // [B]
  Tensor seq_lens;          // [B]

  int64_t batch() const { return seq_lens.shape[0]; }
  int64_t context() const { return req_to_token.shape[1]; }
};

// The lengths of both operations' outputs depend on seq_lens, so outputs() reads it.
struct KvIndicesArgs : RequestTable {
  std::optional<Tensor> starts;  // [B]

  static KvIndicesArgs read(const Tensors& inputs, const Params& params);
  void check_values() const;
  std::vector<Output> outputs() const;
};

struct DraftKvIndicesArgs : RequestTable {
  int64_t steps = 1;
  int64_t topk = 1;
  int64_t page_size = 1;

  static DraftKvIndicesArgs read(const Tensors& inputs, const Params& params);
  void check_values() const;
  std::vector<Output> outputs() const;
};

// How far apart the branches of a request of this length lie in its row.
inline int64_t branch_spacing(int64_t length, int64_t steps, int64_t page_size) {
  return round_up(length % page_size + steps, page_size);
}

}  // namespace attncheck
