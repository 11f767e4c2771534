// Coins, and a team's draw of one token from a row of weights.
#pragma once

#include "core/speculative/sampling.h"
#include "optimized/speculative/team.h"
#include "optimized/tensors.h"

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
    return coins.present ? final_coins(request) : own(request, 1);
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

// A row is taken in tiles, of which each thread has a run of neighbouring tokens.
inline constexpr int kDrawRun = 8;

template <class Members>
GPU_DEVICE bool draws_on(int token) {
  return token / kDrawRun % Members::kSize == Members::rank();
}

// The lowest token whose running sum exceeds coin * total, or -1 if every weight is 0. One sweep finds the
// total; a second scans tile after tile, and stops at the one that passes the mark. Rounding may let a
// running sum rise across a weight of 0, so only a positive weight can be chosen.
template <class Members, class Weight>
GPU_DEVICE int draw_token(int vocab, float coin, Weight weight_of) {
  constexpr int kTile = Members::kSize * kDrawRun;
  const int offset = Members::rank() * kDrawRun;
  float sum = 0;
  int last_possible = -1;
  for (int first = offset; first < vocab; first += kTile) {
    GPU_UNROLL
    for (int i = 0; i < kDrawRun; ++i) {
      const float weight = first + i < vocab ? weight_of(first + i) : 0;
      sum += weight;
      if (weight > 0) last_possible = first + i;
    }
  }
  const float total = Members::reduce(sum, gpu::Sum{});
  if (!(total > 0)) return -1;

  const float mark = coin * total;
  float before_tile = 0;
  for (int tile = 0; tile < vocab; tile += kTile) {
    const int first = tile + offset;
    float weights[kDrawRun];
    float run = 0;
    GPU_UNROLL
    for (int i = 0; i < kDrawRun; ++i) {
      weights[i] = first + i < vocab ? weight_of(first + i) : 0;
      run += weights[i];
    }
    const gpu::Scan<float> scan = Members::running_sum(run);
    float running = before_tile + scan.exclusive;
    before_tile += scan.total;
    if (before_tile <= mark) continue;
    int found = vocab;
    GPU_UNROLL
    for (int i = 0; i < kDrawRun; ++i) {
      running += weights[i];
      if (weights[i] > 0 && running > mark) found = gpu::min(found, first + i);
    }
    found = Members::reduce(found, gpu::Min{});
    if (found < vocab) return found;
  }
  return Members::reduce(last_possible, gpu::Max{});
}

// From the weights that a rejection leaves, weight_of(token, true), or if those are all 0 from the target's.
template <class Members, class Weight>
GPU_DEVICE int draw_final_token(int vocab, float coin, Weight weight_of) {
  int token = -1;
  for (int attempt = 0; attempt < 2 && token < 0; ++attempt)
    token = draw_token<Members>(vocab, coin, [&](int x) { return weight_of(x, attempt == 0); });
  return token;
}

}  // namespace attncheck::optimized
