// The flash loop that prefill and decode share: one block's rows against a span of keys.
//
// Q stays in registers. K and V each have one shared buffer, and each is refilled while the other is in use.
// The block's four warps are laid out over rows (prefill) or over the keys of a tile (decode).
#pragma once

#include "optimized/attention/block_rows.h"

namespace attncheck::optimized {

// kWidth is the head size padded; tiles past the real sizes are skipped at run time.
template <class T, int kWidth, int kRowWarps, int kKeys>
class FlashBlock {
  static constexpr int kTile = gpu::kTile;
  static constexpr int kWarps = 4;
  static constexpr int kKeyWarps = kWarps / kRowWarps;
  static constexpr int kKeyTiles = kKeys / kKeyWarps / kTile;  // of each warp
  static constexpr int kWidthTiles = kWidth / kTile;
  using Softmax = OnlineSoftmax<kWidthTiles>;
  using Scores = gpu::Accumulator[kKeyTiles];

 public:
  static constexpr int kRows = kRowWarps * kTile;
  static constexpr int kThreads = kWarps * gpu::kLanes;
  static constexpr int kSharedBytes = 2 * kKeys * kWidth * static_cast<int>(sizeof(T));
  static_assert(kRows <= 2 * kKeys, "Q passes through the K and V buffers");
  static_assert((kKeyWarps - 1) * Softmax::kSharedFloats * 4 <= kSharedBytes, "and so do the warps' states");

  GPU_DEVICE FlashBlock(const Batch& batch, const Sequence& sequence, int kv_head, int64_t first_row)
      : batch_(batch),
        sequence_(sequence),
        kv_head_(kv_head),
        rows_(batch, sequence, kv_head, first_row, gpu::min<int64_t>(first_row + kRows, sequence.rows())) {}

  // Attends to the keys of `allowed` that these rows see; the others are never touched.
  GPU_DEVICE void attend(Span allowed) {
    const Span seen = sequence_.keys_seen_by_any(rows_.tokens());
    const int begin = gpu::max(allowed.begin, seen.begin);
    const int end = gpu::min(allowed.end, seen.end);
    if (begin >= end) return;
    load_queries();
    load_cache(keys(), batch_.k, begin, end);
    for (int first = begin; first < end; first += kKeys) {
      const int count = has_rows() ? end - first - warp_key() : 0;  // keys from this warp's first on
      gpu::wait_copies<0>();                                        // K has landed
      gpu::barrier();  // for all warps, and they are done with the last V
      load_cache(values(), batch_.v, first, end);
      Scores scores = {};
      score_tile(scores, count);
      gpu::wait_copies<0>();  // V has landed
      gpu::barrier();         // for all warps, and they are done with K
      if (first + kKeys < end) load_cache(keys(), batch_.k, first + kKeys, end);
      if (count <= 0) continue;
      rows_.apply_mask_and_bias(scores, warp_row(), first + warp_key(), end);
      softmax_.update(scores);
      accumulate(scores, count);
    }
    if constexpr (kKeyWarps > 1) gather_warps();
  }

  // Writes query i to token `first_token + i` and state `state` of `target`.
  GPU_DEVICE void write(const States& target, int64_t first_token, int state, bool with_sink) {
    if (has_rows() && warp_key() == 0)
      rows_.write(softmax_, warp_row(), {0, kTile}, {target, first_token, state, with_sink});
  }

 private:
  static GPU_DEVICE int warp_row() { return gpu::warp_id() % kRowWarps * kTile; }
  static GPU_DEVICE int warp_key() { return gpu::warp_id() / kRowWarps * kKeyTiles * kTile; }
  GPU_DEVICE bool has_rows() const { return warp_row() < rows_.count(); }

  static GPU_DEVICE gpu::SharedMatrix<T, kWidth> keys() { return {gpu::shared_memory<T>()}; }
  static GPU_DEVICE gpu::SharedMatrix<T, kWidth> values() {
    return {gpu::shared_memory<T>() + kKeys * kWidth};
  }

  GPU_DEVICE void load_queries() {
    rows_.template stage<kThreads>(keys(), batch_.q);
    gpu::wait_copies<0>();
    gpu::barrier();
    GPU_UNROLL
    for (int d = 0; d < kWidthTiles; ++d) {
      if (has_rows() && d * kTile < batch_.q.width) q_[d] = gpu::load_left(keys(), warp_row(), d * kTile);
    }
    gpu::barrier();
  }

  GPU_DEVICE void load_cache(gpu::SharedMatrix<T, kWidth> target, const Rows& cache, int first,
                             int end) const {
    stage_rows<kThreads>(target, cache, gpu::min(kKeys, end - first),
                         [&](int r) { return sequence_.locate(cache, first + r, kv_head_, rows_.tokens()); });
  }

  GPU_DEVICE void score_tile(Scores& scores, int count) const {
    GPU_UNROLL
    for (int d = 0; d < kWidthTiles; ++d) {
      GPU_UNROLL
      for (int n = 0; n < kKeyTiles; ++n) {
        if (d * kTile >= batch_.q.width || n * kTile >= count) continue;
        gpu::multiply_add<T>(scores[n], q_[d],
                             gpu::load_right_transposed(keys(), warp_key() + n * kTile, d * kTile));
      }
    }
  }

  GPU_DEVICE void accumulate(const Scores& weights, int count) {
    GPU_UNROLL
    for (int n = 0; n < kKeyTiles; ++n) {
      const gpu::Operand p = gpu::to_left<T>(weights[n]);
      GPU_UNROLL
      for (int d = 0; d < kWidthTiles; ++d) {
        if (d * kTile >= batch_.v.width || n * kTile >= count) continue;
        gpu::multiply_add<T>(softmax_.out[d], p,
                             gpu::load_right(values(), warp_key() + n * kTile, d * kTile));
      }
    }
  }

  // Leaves the whole state in warp 0, always added up in the same order.
  GPU_DEVICE void gather_warps() {
    const auto buffer = [](int warp) {
      return gpu::shared_memory<float>() + (warp - 1) * Softmax::kSharedFloats;
    };
    gpu::barrier();
    if (gpu::warp_id() > 0) softmax_.hand_over(buffer(gpu::warp_id()));
    gpu::barrier();
    for (int warp = 1; gpu::warp_id() == 0 && warp < kKeyWarps; ++warp) softmax_.take_over(buffer(warp));
  }

  const Batch& batch_;
  const Sequence& sequence_;
  int kv_head_;
  BlockRows<Sequence> rows_;
  gpu::Operand q_[kWidthTiles] = {};
  Softmax softmax_;
};

}  // namespace attncheck::optimized
