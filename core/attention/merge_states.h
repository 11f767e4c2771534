// The arguments of `merge_states`; docs/operations/attention.md defines it.
#pragma once

#include <vector>

#include "core/arguments.h"

namespace attncheck {

struct MergeStatesArgs {
  Tensor outs;             // [S,T,H,Dv]
  Tensor lses;             // [S,T,H]
  int64_t out_state = -1;  // the state whose memory the outputs are, if any
  Params params;

  static MergeStatesArgs read(const Tensors& inputs, const Params& params);
  void check_values() const;
  std::vector<Output> outputs() const;

  int64_t states() const { return outs.shape[0]; }
  int64_t tokens() const { return outs.shape[1]; }
  int64_t heads() const { return outs.shape[2]; }
  int64_t head_dim_v() const { return outs.shape[3]; }
};

}  // namespace attncheck
