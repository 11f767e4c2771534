// Coins, and a team's draw of one token from a row of weights.
#pragma once

#include "core/speculative/sampling.h"
#include "optimized/common/score_loads.h"
#include "optimized/common/tensors.h"
#include "optimized/speculative/team.h"

namespace attncheck::optimized {

// The coins that were given, or else Philox2x32-10 of (request, purpose, index) under the seed.
struct CoinSource {
  Table<const float> coins;
  Table<const float> final_coins;
  uint64_t seed;

  explicit CoinSource(const Coins& given)
      : coins(given.coins), final_coins(given.final_coins), seed(static_cast<uint64_t>(given.seed)) {}

  GPU_DEVICE float to_accept(int request, int index) const {
    return coins.present ? coins(request, index) : own(request, 3 * index);
  }
  GPU_DEVICE float to_finish(int request) const {
    return final_coins.present ? final_coins(request) : own(request, 1);
  }
  GPU_DEVICE float to_draft(int request, int index) const { return own(request, 3 * index + 2); }

 private:
  GPU_DEVICE float own(uint32_t left, uint32_t right) const {
    auto key = static_cast<uint32_t>(seed ^ (seed >> 32U) * 0x85ebca6bU);
    GPU_UNROLL
    for (int round = 0; round < 10; ++round, key += 0x9e3779b9U) {
      const uint64_t product = uint64_t{0xd256d193U} * left;
      left = static_cast<uint32_t>(product >> 32U) ^ key ^ right;
      right = static_cast<uint32_t>(product);
    }
    return static_cast<float>(left >> 8U) * 0x1p-24F;
  }
};

GPU_DEVICE ThreadScores load_probs(const Table<const float>& probs, int request, int row, int vocab,
                                   ScoreIndices tokens, gpu::Site site = gpu::Site::current()) {
  return FloatRow<const float>{probs.data + probs.offset(request, row), probs.strides[2], vocab}.load(
      tokens, 0, site);
}

// A thread's weights lie within one aligned run of this many tokens.
inline constexpr int kDrawSpan = 64 * kThreadScores;

// Where the scan for a mark may start: the weights before `token` sum to `before`, which does not pass it.
struct DrawStart {
  float before;
  int token;
};

// Of the starts that the team's threads offer, the last.
template <class Members>
GPU_DEVICE DrawStart last_start(DrawStart offer) {
  return gpu::bit_cast<DrawStart>(Members::reduce(gpu::bit_cast<uint64_t>(offer), gpu::Max{}));
}

// The lowest token with a weight whose running sum exceeds the mark, or `vocab`. The team scans tile after
// tile, of which each thread has a run of neighbouring tokens. Rounding may let a running sum rise across a
// weight of 0, which is why the weight must be positive.
template <class Members, class Weights>
GPU_DEVICE int first_past(int vocab, DrawStart start, float mark, Weights weights_of) {
  float before_tile = start.before;
  for (int tile = start.token; tile < vocab; tile += kSweepTile<Members::kSize>) {
    const ScoreIndices tokens{tile + Members::rank() * kThreadScores, kQuad};
    const ThreadScores weights = weights_of(tokens);
    float run = 0;
    GPU_UNROLL
    for (const float weight : weights.at) run += weight;
    const gpu::Scan<float> scan = Members::running_sum(run);
    float running = before_tile + scan.exclusive;
    before_tile += scan.total;
    if (before_tile <= mark) continue;
    int found = vocab;
    GPU_UNROLL
    for (int i = 0; i < kThreadScores; ++i) {
      running += weights.at[i];
      if (weights.at[i] > 0 && running > mark) found = gpu::min(found, tokens[i]);
    }
    found = Members::reduce(found, gpu::Min{});
    if (found < vocab) return found;
  }
  return vocab;
}

// The lowest token whose running sum exceeds coin * total, or -1 if every weight is 0.
// weights_of(ScoreIndices) gives 0 past the vocabulary. Each warp sums one segment of the row, and only the
// segment that holds the mark is read again.
template <class Members, class Weights>
GPU_DEVICE int draw_token(int vocab, float coin, Weights weights_of) {
  constexpr int kLanes = gpu::min(Members::kSize, gpu::kLanes);
  constexpr int kStep = kLanes * kThreadScores;
  const int lane = Members::rank() % kLanes;
  const int steps = gpu::ceil_div(vocab, kSweepTile<Members::kSize>);
  const int segment = Members::rank() / kLanes * steps * kStep;
  const int end = gpu::min(segment + steps * kStep, vocab);
  float sum = 0;
  int last_possible = -1;
  for (ScoreIndices tokens{segment + lane * kQuad, kLanes * kQuad}; tokens.first < end;
       tokens.first += kStep) {
    const ThreadScores weights = weights_of(tokens);
    GPU_UNROLL
    for (int i = 0; i < kThreadScores; ++i) {
      sum += weights.at[i];
      if (weights.at[i] > 0) last_possible = tokens[i];
    }
  }
  const gpu::Scan<float> sums = Members::running_sum(sum);
  if (!(sums.total > 0)) return -1;

  const float mark = coin * sums.total;
  DrawStart start{0, 0};
  if (steps > 1)
    start =
        last_start<Members>(lane == 0 && sums.exclusive <= mark ? DrawStart{sums.exclusive, segment} : start);
  const int found = first_past<Members>(vocab, start, mark, weights_of);
  return found < vocab ? found : Members::reduce(last_possible, gpu::Max{});
}

// From the weights that a rejection leaves, weights_of(tokens, true), or if those are all 0 from the
// target's. draw(weights_of) gives a token or -1. NaN can leave neither with a sum, and then gives token 0.
template <class Draw, class Weights>
GPU_DEVICE int draw_final_token(Draw draw, Weights weights_of) {
  int token = -1;
  for (int attempt = 0; attempt < 2 && token < 0; ++attempt)
    token = draw([&](ScoreIndices tokens) { return weights_of(tokens, attempt == 0); });
  return gpu::max(token, 0);
}

}  // namespace attncheck::optimized
