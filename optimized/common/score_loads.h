// Long rows of scores, read 16 to a thread in four quads of neighbours. A thread starts all four loads before
// it uses any, which is what keeps memory busy when a row has only one block.
#pragma once

#include "optimized/common/tensors.h"
#include "optimized/gpu/block.h"

namespace attncheck::optimized {

inline constexpr int kQuad = 4;
inline constexpr int kQuads = 4;
inline constexpr int kThreadScores = kQuads * kQuad;

// Where a thread's scores are in their row.
struct ScoreIndices {
  int first;
  int stride;  // from one quad to the next: a multiple of kQuad

  GPU_DEVICE int operator[](int i) const { return first + i / kQuad * stride + i % kQuad; }

  // Each quad is all in a row of this length, or all past it.
  GPU_DEVICE bool splits_no_quad(int length) const {
    return first >= 0 && ((*this)[kThreadScores - 1] < length || (length - first) % kQuad == 0);
  }
};

using Quad = gpu::Vector<float, kQuad>;

struct ThreadScores {
  float at[kThreadScores];

  GPU_DEVICE Quad quad(int first) const { return {{at[first], at[first + 1], at[first + 2], at[first + 3]}}; }
  GPU_DEVICE void set_quad(int first, Quad values) {
    GPU_UNROLL
    for (int i = 0; i < kQuad; ++i) at[first + i] = values.at[i];
  }

  // Registers cannot be indexed, so a loop that stays rolled moves the values instead.
  template <int kStep>
  GPU_DEVICE void shift() {
    GPU_UNROLL
    for (int i = 0; i < kThreadScores - kStep; ++i) at[i] = at[i + kStep];
  }
};

// Rows are swept in tiles of kThreadScores for each thread. Neighbouring threads take neighbouring quads.
template <int kThreads>
inline constexpr int kSweepTile = kThreads * kThreadScores;

template <int kThreads>
GPU_DEVICE ScoreIndices indices_in_tile(int tile) {
  return {tile + gpu::thread_id() * kQuad, kThreads * kQuad};
}

// Takes value(index) at each index, kStep at a time. It is for what cannot be read in quads.
template <int kStep, class Value>
GPU_DEVICE ThreadScores one_by_one(ScoreIndices indices, Value value) {
  ThreadScores scores{};
  GPU_NO_UNROLL
  for (int first = 0; first < kThreadScores; first += kStep) {
    scores.shift<kStep>();
    GPU_UNROLL
    for (int i = 0; i < kStep; ++i) scores.at[kThreadScores - kStep + i] = value(indices[first] + i);
  }
  return scores;
}

// A row of floats with any stride and alignment. A quad is one access where both allow it.
template <class Float>
struct FloatRow {
  gpu::Global<Float> data;
  int64_t stride;
  int length;

  // Floats from the last multiple of 16 bytes to the row's start.
  GPU_DEVICE int skew() const {
    return static_cast<int>(reinterpret_cast<uintptr_t>(data.address()) / sizeof(float) % kQuad);
  }

  // Indices that are not in the row get `outside`.
  GPU_DEVICE ThreadScores load(ScoreIndices indices, float outside,
                               gpu::Site site = gpu::Site::current()) const {
    if (!has_quads(indices)) {
      return one_by_one<kQuad>(
          indices, [&](int index) { return holds(index) ? data.load(index * stride, site) : outside; });
    }
    ThreadScores scores;
    GPU_UNROLL
    for (int i = 0; i < kThreadScores; i += kQuad) {
      Quad quad{{outside, outside, outside, outside}};
      if (indices[i] < length) quad = data.template load<Quad>(indices[i], site);
      scores.set_quad(i, quad);
    }
    return scores;
  }

  GPU_DEVICE void store(ScoreIndices indices, ThreadScores scores,
                        gpu::Site site = gpu::Site::current()) const {
    if (has_quads(indices)) {
      GPU_UNROLL
      for (int i = 0; i < kThreadScores; i += kQuad) {
        if (indices[i] < length) data.store(indices[i], scores.quad(i), site);
      }
    } else {
      GPU_NO_UNROLL
      for (int i = 0; i < kThreadScores && indices[i] < length; ++i) {
        data.store(indices[i] * stride, scores.at[0], site);
        scores.shift<1>();
      }
    }
  }

 private:
  GPU_DEVICE bool holds(int index) const { return index >= 0 && index < length; }
  GPU_DEVICE bool has_quads(ScoreIndices indices) const {
    return stride == 1 && (skew() + indices.first) % kQuad == 0 && indices.splits_no_quad(length);
  }
};

// Numbers the block's picks in a tile, in the order of their indices and from `before` on, and returns the
// next number. Unless that is past `limit`, visit(i, rank) is called for each i of this thread that is
// picked. Every thread of the block must make the call, which uses the start of shared memory.
template <int kThreads, class Picked, class Visit>
GPU_DEVICE int rank_in_tile(int before, int limit, Picked picked, Visit visit,
                            gpu::Site site = gpu::Site::current()) {
  using Counts = gpu::Vector<uint16_t, kQuads>;  // scanned as one number, since no field can carry
  uint32_t halves[2] = {};
  GPU_UNROLL
  for (int i = 0; i < kThreadScores; ++i) halves[i / (2 * kQuad)] += picked(i) ? 1U << i / kQuad % 2 * 16 : 0;
  const auto scan = gpu::scan_block<kThreads>(gpu::bit_cast<uint64_t>(halves), uint64_t{0}, gpu::Sum{},
                                              gpu::shared_memory<uint32_t>(), site);
  const auto earlier = gpu::bit_cast<Counts>(scan.exclusive);
  const auto totals = gpu::bit_cast<Counts>(scan.total);
  const int next = before + totals.at[0] + totals.at[1] + totals.at[2] + totals.at[3];
  if (next > limit) return next;
  GPU_UNROLL
  for (int quad = 0; quad < kQuads; ++quad) {
    int rank = before + earlier.at[quad];
    GPU_UNROLL
    for (int i = 0; i < kQuad; ++i) {
      if (picked(quad * kQuad + i)) visit(quad * kQuad + i, rank++);
    }
    before += totals.at[quad];
  }
  return next;
}

}  // namespace attncheck::optimized
