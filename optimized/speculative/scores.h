// The target's logits with their bias and mask applied, as a kernel reads them.
#pragma once

#include "core/speculative/target_probs.h"
#include "optimized/common/radix_select.h"
#include "optimized/common/score_loads.h"
#include "optimized/common/tensors.h"

namespace attncheck::optimized {

struct Scores {
  Reals logits;
  Reals bias;
  Table<const uint32_t> mask;
  int vocab;
  bool in_quads;

  explicit Scores(const TargetLogits& target)
      : logits(target.logits),
        bias(target.bias),
        mask(target.vocab_mask),
        vocab(static_cast<int>(target.vocab())),
        in_quads(has_quads(target.logits) && (!target.bias || has_quads(*target.bias))) {}

  // `tokens.first` is a multiple of kQuad. Those past the vocabulary score -inf.
  GPU_DEVICE ThreadScores load(int request, int node, ScoreIndices tokens,
                               gpu::Site site = gpu::Site::current()) const {
    const int64_t row = logits.table.offset(request, node);
    if (!in_quads || tokens.first >= vocab || !tokens.splits_no_quad(vocab))
      return one_by_one<1>(
          tokens, [&](int token) { return token < vocab ? score(request, node, token, site) : -gpu::kInf; });
    ThreadScores scores = load_quads(logits, row, tokens, site);
    if (bias.table.present) {
      const ThreadScores added = load_quads(bias, bias.table.offset(request), tokens, site);
      GPU_UNROLL
      for (int i = 0; i < kThreadScores; ++i) scores.at[i] += added.at[i];
    }
    if (mask.present || tokens[kThreadScores - 1] >= vocab) {
      GPU_UNROLL
      for (int first = 0; first < kThreadScores; first += kQuad) {
        const uint32_t bits = tokens[first] < vocab ? allowed(request, node, tokens[first]) : 0;
        GPU_UNROLL
        for (int i = 0; i < kQuad; ++i) {
          if ((bits >> i & 1U) == 0) scores.at[first + i] = -gpu::kInf;
        }
      }
    }
    return scores;
  }

 private:
  // Every row is contiguous, and starts at a multiple of a quad's size.
  static bool has_quads(const Tensor& rows) {
    auto elements = static_cast<int64_t>(reinterpret_cast<uintptr_t>(rows.data)) / size_of(rows.dtype);
    for (int axis = 0; axis + 1 < rows.rank(); ++axis)
      elements |= rows.shape[axis] > 1 ? rows.strides[axis] : 0;
    return rows.strides.back() == 1 && elements % kQuad == 0;
  }

  // Bit 0 is the token's.
  GPU_DEVICE uint32_t allowed(int request, int node, uint32_t token) const {
    return mask.present ? mask(request, node, token / 32) >> token % 32 : ~0U;
  }

  GPU_DEVICE float score(int request, int node, int token, gpu::Site site) const {
    if ((allowed(request, node, token) & 1U) == 0) return -gpu::kInf;
    const int64_t offset = logits.table.offset(request, node, token);
    const float logit = logits.dtype == DType::f32
                            ? logits.table.data.load<float>(offset, site)
                            : widen(logits.table.data.load<uint16_t>(offset, site), logits.dtype);
    return logit + bias.value_or(0, request, token, site);
  }

  // A quad past the vocabulary repeats the first, so that no branch comes between the loads.
  GPU_DEVICE ThreadScores load_quads(const Reals& reals, int64_t row, ScoreIndices tokens,
                                     gpu::Site site) const {
    const gpu::Global<const std::byte> data = reals.table.data + row;
    const auto start = [&](int i) -> uint32_t { return tokens[i] < vocab ? tokens[i] : tokens.first; };
    ThreadScores values;
    if (reals.dtype == DType::f32) {
      GPU_UNROLL
      for (int i = 0; i < kThreadScores; i += kQuad) values.set_quad(i, data.load<Quad>(start(i) * 4U, site));
      return values;
    }
    gpu::Words<2> pairs[kQuads];
    GPU_UNROLL
    for (int i = 0; i < kThreadScores; i += kQuad)
      pairs[i / kQuad] = data.load<gpu::Words<2>>(start(i) * 2U, site);
    const auto widen_all = [&](DType dtype) {
      GPU_UNROLL
      for (int i = 0; i < kThreadScores; ++i)
        values.at[i] = widen(pairs[i / kQuad].at[i / 2 % 2] >> (i % 2 * 16), dtype);
    };
    if (reals.dtype == DType::f16) {
      widen_all(DType::f16);
    } else {
      widen_all(DType::bf16);
    }
    return values;
  }
};

// A token with the highest score, and the lowest among equals. A thread offers its tokens in ascending order.
struct Argmax {
  float score = -gpu::kInf;
  int token = 0;

  GPU_DEVICE void offer(ScoreIndices tokens, const ThreadScores& scores) {
    GPU_UNROLL
    for (int i = 0; i < kThreadScores; ++i) {
      if (scores.at[i] > score) *this = {scores.at[i], tokens[i]};
    }
  }

  // The maximum of (score, complement of the token) as one integer.
  template <class Members>
  GPU_DEVICE Argmax of_team() const {
    const uint64_t best =
        Members::reduce(uint64_t{ordered_key(score)} << 32U | ~static_cast<uint32_t>(token), gpu::Max{});
    return {value_of_key(best >> 32U), static_cast<int>(~static_cast<uint32_t>(best))};
  }
};

}  // namespace attncheck::optimized
