// The arguments of `commit` and of `move_kv`, which follows it; docs/operations/speculative.md defines them.
#pragma once

#include "core/arguments.h"

namespace attncheck {

struct CommitArgs {
  Tensor accept_index;                // [B,S+1]
  Tensor predict;                     // [B·n]
  Tensor cache_loc;                   // [B·n]
  Tensor seq_lens;                    // [B]
  std::optional<Tensor> stop_tokens;  // [stops]
  std::optional<Tensor> tokens_left;  // [B]
  int64_t page_size = 1;

  static CommitArgs read(const Tensors& inputs, const Params& params);
  void check_values() const;
  std::vector<Output> outputs() const;

  int64_t batch() const { return seq_lens.shape[0]; }
  int64_t steps() const { return accept_index.shape[1] - 1; }
  int64_t nodes() const { return batch() == 0 ? 0 : predict.shape[0] / batch(); }
};

struct MoveKvArgs {
  Tensor cache;         // [slots,E]
  Tensor source_slots;  // [lists,moves]; a flat list is one row
  Tensor kept_slots;
  bool flat = false;

  static MoveKvArgs read(const Tensors& inputs, const Params& params);
  void check_values() const;
  std::vector<Output> outputs() const { return {{"cache", cache.dtype, cache.shape}}; }
};

}  // namespace attncheck
