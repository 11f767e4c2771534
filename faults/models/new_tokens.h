// The new tokens of a batch whose context is paged by `block_table`.
#pragma once

#include "faults/models/kernels.h"

namespace attncheck::faults {

struct NewToken {
  int64_t row;
  int64_t request;
  int64_t index;  // among the request's new tokens
  int64_t position;
};

inline std::vector<NewToken> new_tokens(const Call& call) {
  const Tensor& starts = call.inputs.at("cu_seqlens_q");
  const Tensor& lengths = call.inputs.at("seq_lens");
  std::vector<NewToken> tokens;
  for (int64_t b = 0; b < lengths.shape[0]; ++b) {
    for (int64_t row = starts.integer(b); row < starts.integer(b + 1); ++row)
      tokens.push_back({row, b, row - starts.integer(b), lengths.integer(b) - (starts.integer(b + 1) - row)});
  }
  return tokens;
}

inline Slot slot_in(const Tensor& block_table, int64_t request, int64_t position, int64_t page_size) {
  return {block_table.integer(request, position / page_size), position % page_size};
}

}  // namespace attncheck::faults
