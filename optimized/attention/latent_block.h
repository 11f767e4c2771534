// Attention on entries that are both key and value: 32 rows against a span of keys, 32 at a time.
//
// An entry enters shared memory once, and serves both products. No warp could hold 16 rows of 576 query
// numbers and 512 sums, so four warps share the rows, and each takes every fourth tile of channels. They add
// up their partial dot products through shared memory, run the same softmax on them, and accumulate their own
// channels.
#pragma once

#include "optimized/attention/block_rows.h"

namespace attncheck::optimized {

inline constexpr int kMostLatent = 512;
inline constexpr int kMostEntry = 576;
inline constexpr int kLatentRows = 32;
inline constexpr int kLatentKeys = 32;

template <class T>
using EntryTile = gpu::SharedMatrix<T, kMostEntry>;

inline void expect_latent_sizes(DType q_dtype, int64_t latent_dim, int64_t rope_dim) {
  if (q_dtype == DType::f32) throw gpu::Unsupported("q must be 16-bit or FP8");
  if (latent_dim % gpu::kTile != 0 || rope_dim % kChunk != 0 || latent_dim > kMostLatent ||
      latent_dim + rope_dim > kMostEntry) {
    throw gpu::Unsupported("C must be a multiple of 16, up to 512, and R a multiple of 8, up to 576 - C");
  }
}

template <class T, class Keys>
class LatentBlock {
  static constexpr int kTile = gpu::kTile;
  static constexpr int kSlices = 4;  // warps that share rows
  static constexpr int kWarps = kLatentRows / kTile * kSlices;
  static constexpr int kKeyTiles = kLatentKeys / kTile;
  static constexpr int kDepthTiles = kMostEntry / kTile / kSlices;  // of each warp
  static constexpr int kValueTiles = kMostLatent / kTile / kSlices;
  static constexpr int kBufferSize = kLatentKeys * kMostEntry;
  static constexpr int kScoreFloats = kTile * kLatentKeys;  // of each warp
#ifdef GPU_AMD
  static constexpr int kBuffers = 1;  // two would not fit, and its copies are not asynchronous
#else
  static constexpr int kBuffers = 2;
#endif
  using Entries = EntryTile<T>;
  using Scores = gpu::Accumulator[kKeyTiles];
  using Four = gpu::Vector<float, gpu::kTileColumns>;

 public:
  static constexpr int kThreads = kWarps * gpu::kLanes;
  static constexpr int kSharedBytes =
      kBuffers * kBufferSize * static_cast<int>(sizeof(T)) + kWarps * kScoreFloats * 4;
  static_assert(kLatentRows <= kLatentKeys, "Q passes through the first buffer");

  // A query is its row of batch.q, and then that of `q_rope`, whose width may be 0.
  GPU_DEVICE LatentBlock(const Batch& batch, const Rows& q_rope, const BlockRows<Keys>& rows)
      : batch_(batch), q_rope_(q_rope), rows_(rows) {}

  // stage(target, first, count) starts to copy that many entries from key `first` on, as stage_rows does.
  template <class Stage>
  GPU_DEVICE void attend(Span keys, Stage stage) {
    if (keys.begin >= keys.end) return;
    const auto load_entries = [&](int buffer, int first) {
      if (first < keys.end) stage(entries(buffer), first, gpu::min(kLatentKeys, keys.end - first));
    };
    load_queries();
    load_entries(0, keys.begin);
    for (int first = keys.begin, buffer = 0; first < keys.end;
         first += kLatentKeys, buffer = (buffer + 1) % kBuffers) {
      gpu::wait_copies<0>();
      gpu::barrier();  // this tile has landed, and all warps are done with the last
      if constexpr (kBuffers == 2) load_entries(1 - buffer, first + kLatentKeys);
      if (has_rows()) score_slice(entries(buffer), keys.end - first);
      gpu::barrier();
      if (has_rows()) {
        Scores scores = {};
        add_slices(scores);
        rows_.apply_mask_and_bias(scores, warp_row(), first, keys.end);
        softmax_.update(scores);
        accumulate(scores, entries(buffer), keys.end - first);
      }
      if constexpr (kBuffers == 1) {
        gpu::barrier();
        load_entries(0, first + kLatentKeys);
      }
    }
  }

  GPU_DEVICE void write(const Destination& to) {
    if (has_rows()) rows_.write(softmax_, warp_row(), {column_of(0), kSlices * kTile}, to);
  }

 private:
  static GPU_DEVICE int warp_row() { return gpu::warp_id() / kSlices * kTile; }
  static GPU_DEVICE int column_of(int tile) { return (tile * kSlices + gpu::warp_id() % kSlices) * kTile; }
  GPU_DEVICE bool has_rows() const { return warp_row() < rows_.count(); }
  GPU_DEVICE int depth() const { return batch_.q.width + q_rope_.width; }

  static GPU_DEVICE Entries entries(int buffer) { return {gpu::shared_memory<T>() + buffer * kBufferSize}; }

  // The matrix from a warp's d-th tile of channels on. The swizzle repeats at that distance, and written so,
  // the compiler keeps one address for all of the tiles.
  static GPU_DEVICE Entries shifted(Entries tile, int d) { return {tile.base + d * kSlices * kTile}; }

  // Where this lane's counterpart in `warp` leaves row r of its n-th tile of partial dot products.
  static GPU_DEVICE gpu::Shared<float> partial_scores(int warp, int n, int r) {
    return gpu::shared_memory<float>() +
           (kBuffers * kBufferSize / 2 + warp * kScoreFloats +
            ((n * gpu::kTileRows + r) * gpu::kLanes + gpu::lane_id()) * gpu::kTileColumns);
  }

  GPU_DEVICE void load_queries() {
    gpu::barrier();  // a persistent block may still be reading its last tile
    rows_.template stage<kThreads>(entries(0), batch_.q);
    if (q_rope_.width > 0) rows_.template stage<kThreads>(entries(0), q_rope_, batch_.q.width);
    gpu::wait_copies<0>();
    gpu::barrier();
    GPU_UNROLL
    for (int d = 0; d < kDepthTiles; ++d) {
      if (has_rows() && column_of(d) < depth())
        q_[d] = gpu::load_left(shifted(entries(0), d), warp_row(), column_of(0));
    }
    gpu::barrier();
  }

  GPU_DEVICE void score_slice(Entries tile, int count) const {
    GPU_UNROLL
    for (int n = 0; n < kKeyTiles; ++n) {
      gpu::Accumulator sum = {};
      GPU_UNROLL
      for (int d = 0; d < kDepthTiles; ++d) {
        if (column_of(d) < depth() && n * kTile < count)
          gpu::multiply_add<T>(sum, q_[d],
                               gpu::load_right_transposed(shifted(tile, d), n * kTile, column_of(0)));
      }
      GPU_UNROLL
      for (int r = 0; r < gpu::kTileRows; ++r)
        partial_scores(gpu::warp_id(), n, r).store(0, gpu::bit_cast<Four>(sum.at[r]));
    }
  }

  // Every warp adds in the same order, so all hold the same bits.
  static GPU_DEVICE void add_slices(Scores& scores) {
    GPU_UNROLL
    for (int slice = 0; slice < kSlices; ++slice) {
      GPU_UNROLL
      for (int i = 0; i < kKeyTiles * gpu::kTileRows; ++i) {
        const int n = i / gpu::kTileRows;
        const int r = i % gpu::kTileRows;
        const auto part =
            partial_scores(gpu::warp_id() / kSlices * kSlices + slice, n, r).template load<Four>(0);
        GPU_UNROLL
        for (int c = 0; c < gpu::kTileColumns; ++c) scores[n].at[r][c] += part.at[c];
      }
    }
  }

  GPU_DEVICE void accumulate(const Scores& weights, Entries tile, int count) {
    GPU_UNROLL
    for (int n = 0; n < kKeyTiles; ++n) {
      const gpu::Operand p = gpu::to_left<T>(weights[n]);
      GPU_UNROLL
      for (int d = 0; d < kValueTiles; ++d) {
        if (column_of(d) < batch_.output.out.width && n * kTile < count)
          gpu::multiply_add<T>(softmax_.out[d], p,
                               gpu::load_right(shifted(tile, d), n * kTile, column_of(0)));
      }
    }
  }

  const Batch& batch_;
  const Rows& q_rope_;
  const BlockRows<Keys>& rows_;
  gpu::Operand q_[kDepthTiles] = {};
  OnlineSoftmax<kValueTiles> softmax_;
};

}  // namespace attncheck::optimized
