// The arguments of `pad_sequences`; docs/operations/cache.md defines it.
#pragma once

#include "core/arguments.h"

namespace attncheck {

struct PadSequencesArgs {
  Tensor x;           // [T,E]
  Tensor cu_seqlens;  // [B+1]
  int64_t max_len = 0;

  static PadSequencesArgs read(const Tensors& inputs, const Params& params);
  void check_values() const;
  std::vector<Output> outputs() const;

  int64_t batch() const { return cu_seqlens.shape[0] - 1; }
  int64_t width() const { return x.shape[1]; }
  int64_t length(int64_t b) const { return cu_seqlens.integer(b + 1) - cu_seqlens.integer(b); }
};

}  // namespace attncheck
