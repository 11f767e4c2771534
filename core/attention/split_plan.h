// The arguments of `split_plan`; docs/operations/attention.md defines it.
#pragma once

#include <vector>

#include "core/arguments.h"

namespace attncheck {

inline constexpr int64_t kMostWorkers = int64_t{1} << 20;
inline constexpr int64_t kMostWorkRows = int64_t{1} << 24;  // two small tensors can ask for them all

// The columns of `work`: request, q_begin, q_end, kv_begin and kv_end.
inline constexpr int64_t kWorkColumns = 5;

struct SplitPlanArgs {
  Tensor cu_seqlens_q;  // [B+1]
  Tensor seq_lens;      // [B]
  int64_t workers = 1;
  int64_t q_tile = 1;
  int64_t kv_granularity = 1;
  int64_t max_splits = 1;
  bool causal = false;
  Params params;  // with defaults filled in

  // Checks names, types and shapes. Reads no elements.
  static SplitPlanArgs read(const Tensors& inputs, const Params& params);
  void check_values() const;

  // The size of `work` follows from the lengths, so this reads them, once check_values has passed.
  std::vector<Output> outputs() const;

  int64_t batch() const { return seq_lens.shape[0]; }
  int64_t queries(int64_t request) const {
    return cu_seqlens_q.integer(request + 1) - cu_seqlens_q.integer(request);
  }
  int64_t tiles() const;
};

}  // namespace attncheck
