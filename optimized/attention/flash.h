// The flash loop that prefill and decode share: one block's rows against a span of keys.
//
// The block's warps are laid out over rows (prefill) or over the keys of a tile (decode). Up to 128 channels
// nothing is tested between matrix instructions, so that the compiler can run operand loads and exponentials
// beside them: padding is multiplied as zeros.
#pragma once

#include "optimized/attention/block_rows.h"
#include "optimized/attention/key_stream.h"

namespace attncheck::optimized {

struct FlashShape {
  int row_warps;
  int row_tiles;  // of each warp, which share every operand that it loads of K and V
  int key_warps;
  int keys;    // in a tile
  int stages;  // buffers for each of K and V
};

// kWidth is the head size padded.
template <class T, int kWidth, FlashShape kShape>
class FlashBlock {
  static constexpr int kTile = gpu::kTile;
  static constexpr int kRowWarps = kShape.row_warps;
  static constexpr int kKeyWarps = kShape.key_warps;
  static constexpr int kRowTiles = kShape.row_tiles;
  static constexpr int kStages = kShape.stages;
  static constexpr int kKeyTiles = kShape.keys / kKeyWarps / kTile;  // of each warp
  static constexpr int kWidthTiles = kWidth / kTile;

 public:
  static constexpr int kRows = kRowWarps * kRowTiles * kTile;
  static constexpr int kThreads = kRowWarps * kKeyWarps * gpu::kLanes;

 private:
  using Stream = KeyStream<T, kWidth, kShape.keys, kStages, kThreads>;
  using Matrix = gpu::SharedMatrix<T, kWidth>;
  using Softmax = OnlineSoftmax<kWidthTiles>;
  using Scores = gpu::Accumulator[kRowTiles][kKeyTiles];
  using Weights = gpu::Operand[kRowTiles][kKeyTiles];

  // Q passes through the stream's memory into registers, if it takes at most 32. Otherwise it lies beside it.
  static constexpr bool kQueriesInRegisters = kRowTiles * kWidthTiles * sizeof(gpu::Operand) <= 32 * 4;
  static constexpr int kQueryOffset = kQueriesInRegisters ? 0 : Stream::kSharedBytes;

 public:
  static constexpr int kSharedBytes =
      gpu::max(Stream::kSharedBytes, kQueryOffset + kRows * kWidth * static_cast<int>(sizeof(T)));
  static_assert((kKeyWarps - 1) * Softmax::kSharedFloats * 4 <= kSharedBytes, "room for the warps' states");
  static_assert(kRowTiles <= 2 && (kKeyWarps == 1 || kRowWarps * kRowTiles == 1));

  GPU_DEVICE FlashBlock(const Batch& batch, const Sequence& sequence, int kv_head, int64_t first_row)
      : batch_(batch),
        sequence_(sequence),
        kv_head_(kv_head),
        rows_(batch, sequence, kv_head, first_row, gpu::min<int64_t>(first_row + kRows, sequence.rows())) {}

  // Attends to the keys of `allowed` that these rows see; the others are never touched.
  GPU_DEVICE void attend(Span allowed) {
    const Span seen = sequence_.keys_seen_by_any(rows_.tokens());
    Span keys{gpu::max(allowed.begin, seen.begin), gpu::min(allowed.end, seen.end)};
    if (keys.begin >= keys.end) return;
    if (batch_.fixed_tiles) keys.begin -= (keys.begin - allowed.begin) & (kShape.keys - 1);
    const int warp_end = gpu::min(keys.end, end_for_warp());
    Stream stream(batch_, sequence_, kv_head_, rows_.tokens(), keys);
    load_queries();
    GPU_NO_UNROLL
    for (int tile = -kStages; !stream.is_past_end(tile); ++tile) {
      const int first = stream.first_key(tile) + warp_key();
      const bool busy = tile >= 0 && first < warp_end;
      Weights weights = {};
      const Matrix k = stream.await_keys(tile);
      if (busy) {
        Scores scores = {};
        score_tile(scores, k);
        if (!rows_.is_plain(first, kKeyTiles, keys.end)) apply_features(scores, first, keys.end);
        update_softmax(scores, weights);
      }
      const Matrix v = stream.await_values(tile);
      if (busy) accumulate(weights, v);
    }
    if constexpr (kKeyWarps > 1) gather_warps();
  }

  // Writes query i to token `first_token + i` and state `state` of `target`.
  GPU_DEVICE void write(const States& target, int64_t first_token, int state, bool with_sink) {
    if (warp_key() != 0) return;
    GPU_UNROLL
    for (int m = 0; m < kRowTiles; ++m) {
      if (warp_row(m) < rows_.count())
        rows_.write(softmax_[m], warp_row(m), {0, kTile}, {target, first_token, state, with_sink});
    }
  }

 private:
  GPU_DEVICE int warp_row(int m) const { return (warp_ % kRowWarps * kRowTiles + m) * kTile; }
  GPU_DEVICE int warp_key() const { return kKeyWarps == 1 ? 0 : warp_ * kKeyTiles * kTile; }
  static GPU_DEVICE Matrix queries() { return {gpu::shared_memory<T>() + kQueryOffset / 2}; }

  GPU_DEVICE gpu::Operand load_query_tile(int m, int d) const {
    return gpu::load_left(queries().from(warp_row(0), 0), m * kTile, d * kTile);
  }

  // The widest instance skips its last tiles of channels, 64 at a time.
  static GPU_DEVICE bool is_past(int d, const Rows& rows) {
    return d * kTile >= kFilledColumns && d % 4 == 0 && d * kTile >= rows.width;
  }

  // No row of this warp sees a key from here on.
  GPU_DEVICE int end_for_warp() const {
    if (warp_row(0) >= rows_.count()) return 0;
    const int last = rows_.query_at(warp_row(kRowTiles) - 1);
    return sequence_.keys_seen_by_any({rows_.tokens().begin, last + 1}).end;
  }

  // In shared memory, Q lands with the first keys.
  GPU_DEVICE void load_queries() {
    rows_.template stage<kThreads>(queries(), batch_.q, 0, {kRowTiles * kTile, kWidth});
    if constexpr (kQueriesInRegisters) {
      gpu::wait_copies<0>();
      gpu::barrier();
      GPU_UNROLL
      for (int i = 0; i < kRowTiles * kWidthTiles; ++i) {
        const int d = i / kRowTiles;
        if (warp_row(0) < rows_.count()) q_[i] = load_query_tile(i % kRowTiles, d);
      }
      gpu::barrier();
    }
  }

  GPU_DEVICE gpu::Operand query_tile(int m, int d) const {
    if constexpr (kQueriesInRegisters) {
      return q_[d * kRowTiles + m];
    } else {
      return load_query_tile(m, d);
    }
  }

  GPU_DEVICE void score_tile(Scores& scores, Matrix keys) const {
    GPU_UNROLL
    for (int d = 0; d < kWidthTiles; ++d) {
      if (is_past(d, batch_.q)) break;
      gpu::Operand q[kRowTiles];
      GPU_UNROLL
      for (int m = 0; m < kRowTiles; ++m) q[m] = query_tile(m, d);
      GPU_UNROLL
      for (int n = 0; n < kKeyTiles; ++n) {
        const gpu::Operand k = gpu::load_right_transposed(keys.from(warp_key(), 0), n * kTile, d * kTile);
        GPU_UNROLL
        for (int m = 0; m < kRowTiles; ++m) gpu::multiply_add<T>(scores[m][n], q[m], k);
      }
    }
    GPU_UNROLL
    for (int m = 0; m < kRowTiles; ++m) rows_.apply_scale(scores[m]);
  }

  // The row tiles take turns in the same registers, so that this long and rare code is compiled once.
  GPU_DEVICE void apply_features(Scores& scores, int first, int end) const {
    GPU_NO_UNROLL
    for (int m = 0; m < kRowTiles; ++m) {
      rows_.apply_features(scores[0], warp_row(m), first, end);
      GPU_UNROLL
      for (int n = 0; n < kKeyTiles; ++n) {
        const gpu::Accumulator done = scores[0][n];
        scores[0][n] = scores[kRowTiles - 1][n];
        scores[kRowTiles - 1][n] = done;
      }
    }
  }

  GPU_DEVICE void update_softmax(Scores& scores, Weights& weights) {
    GPU_UNROLL
    for (int m = 0; m < kRowTiles; ++m) {
      softmax_[m].update(scores[m]);
      GPU_UNROLL
      for (int n = 0; n < kKeyTiles; ++n) weights[m][n] = gpu::to_left<T>(scores[m][n]);
    }
  }

  GPU_DEVICE void accumulate(const Weights& weights, Matrix values) {
    GPU_UNROLL
    for (int n = 0; n < kKeyTiles; ++n) {
      GPU_UNROLL
      for (int d = 0; d < kWidthTiles; ++d) {
        if (is_past(d, batch_.v)) break;
        const gpu::Operand v = gpu::load_right(values.from(warp_key(), 0), n * kTile, d * kTile);
        GPU_UNROLL
        for (int m = 0; m < kRowTiles; ++m) gpu::multiply_add<T>(softmax_[m].out[d], weights[m][n], v);
      }
    }
  }

  // Leaves the whole state in warp 0, always added up in the same order.
  GPU_DEVICE void gather_warps() {
    const auto buffer = [](int warp) {
      return gpu::shared_memory<float>() + (warp - 1) * Softmax::kSharedFloats;
    };
    gpu::barrier();
    if (warp_ > 0) softmax_[0].hand_over(buffer(warp_));
    gpu::barrier();  // the other warps have stored their states
    GPU_NO_UNROLL
    for (int warp = 1; warp_ == 0 && warp < kKeyWarps; ++warp) softmax_[0].take_over(buffer(warp));
  }

  const Batch& batch_;
  const Sequence& sequence_;
  int kv_head_;
  int warp_ = gpu::uniform(gpu::warp_id());
  BlockRows<Sequence> rows_;
  gpu::Operand q_[kQueriesInRegisters ? kRowTiles * kWidthTiles : 1] = {};
  Softmax softmax_[kRowTiles];
};

}  // namespace attncheck::optimized
