// The target's logits with their bias and mask applied, as a kernel reads them.
#pragma once

#include "core/speculative/target_probs.h"
#include "optimized/radix_select.h"
#include "optimized/tensors.h"

namespace attncheck::optimized {

struct Scores {
  Reals logits;
  Reals bias;
  Table<const uint32_t> mask;
  int vocab;

  explicit Scores(const TargetLogits& target)
      : logits(target.logits),
        bias(target.bias),
        mask(target.vocab_mask),
        vocab(static_cast<int>(target.vocab())) {}

  GPU_DEVICE float operator()(int request, int node, int token) const {
    if (mask.present && (mask(request, node, token / 32) >> token % 32 & 1U) == 0) return -gpu::kInf;
    const int64_t offset = logits.table.offset(request, node, token);
    const float logit = logits.dtype == DType::f32
                            ? logits.table.data.load<float>(offset)
                            : widen(logits.table.data.load<uint16_t>(offset), logits.dtype);
    return logit + bias.value_or(0, request, token);
  }

  // The lowest among equals: the maximum of (score, complement of the token) as one integer.
  template <class Members>
  GPU_DEVICE int argmax(int request, int node) const {
    uint64_t best = 0;
    for (int token = Members::rank(); token < vocab; token += Members::kSize) {
      const uint64_t rank = ordered_key((*this)(request, node, token));
      best = gpu::max(best, rank << 32U | ~static_cast<uint32_t>(token));
    }
    return static_cast<int>(~static_cast<uint32_t>(Members::reduce(best, gpu::Max{})));
  }
};

}  // namespace attncheck::optimized
