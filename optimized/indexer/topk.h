// The top-k kernel, for `topk` and for the indexer's last step.
#pragma once

#include "optimized/common/tensors.h"

namespace attncheck::optimized {

// The tokens that one launch works on: `count` entries of a list from `first` on, of which a negative one is
// skipped. Without a list, entry i is token i.
struct TokenList {
  Indices tokens;
  int64_t first = 0;
  int64_t count = 0;
  bool packed_logits = false;  // row i of the logits is the launch's i-th token, not token i

  GPU_DEVICE int token(int64_t i) const {
    if (i >= count) return -1;
    return tokens.present ? tokens(first + i) : static_cast<int>(first + i);
  }
  GPU_DEVICE int64_t logits_row(int64_t i, int token) const { return packed_logits ? i : token; }
};

// What is not present is left out, as in the operation.
struct TopkJob {
  TokenList list;
  Tensor logits;  // [T,N]
  Indices lengths;
  Indices starts;
  Indices offsets;
  Indices page_table;
  Indices cu_seqlens_q;
  int requests = 0;
  Tensor indices;  // [T,k*expand + expand - 1]
  Indices positions;
  int expand = 1;
};

void launch_topk(const TopkJob& job, void* stream);

// The last request that starts at or before `token`; `requests` for a padding row.
GPU_DEVICE int find_request(const Indices& cu_seqlens_q, int requests, int token) {
  int request = 0;
  for (int left = requests; left > 0;) {
    const int step = (left + 1) / 2;
    const bool started = cu_seqlens_q(request + step) <= token;
    request += started ? step : 0;
    left = started ? left - step : step - 1;
  }
  return request;
}

}  // namespace attncheck::optimized
