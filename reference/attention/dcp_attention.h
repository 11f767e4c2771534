// Decode context parallelism changes where the keys are, and nothing else of causal attention.
#pragma once

#include <algorithm>

#include "core/attention/dcp_attention.h"
#include "reference/attention/attention.h"

namespace attncheck::reference {

inline KeyFinder key_finder(const DcpArgs& args) {
  return [shared = std::make_shared<const DcpArgs>(args)](int64_t request, int64_t key) {
    return shared->locate(request, key);
  };
}

// [N,B]: every whole round of N * I tokens gives each rank I, and the rest is dealt from rank 0 on.
inline Tensor local_lens(const DcpArgs& args) {
  const int64_t round = args.ranks() * args.interleave;
  Tensor lengths = Tensor::zeros(DType::i32, {args.ranks(), args.context.batch});
  for (int64_t rank = 0; rank < args.ranks(); ++rank) {
    for (int64_t b = 0; b < args.context.batch; ++b) {
      const int64_t tokens = args.context.keys(b);
      const int64_t length = tokens / round * args.interleave +
                             std::clamp<int64_t>(tokens % round - rank * args.interleave, 0, args.interleave);
      lengths.write(lengths.at(rank, b), static_cast<double>(length));
    }
  }
  return lengths;
}

}  // namespace attncheck::reference
