// The flash loop that prefill and decode share: one block's rows against a span of keys.
//
// Q stays in registers. K and V each have one shared buffer, and each is refilled while the other is in use.
// The block's four warps are laid out over rows (prefill) or over the keys of a tile (decode).
#pragma once

#include "optimized/attention/batch.h"
#include "optimized/attention/online_softmax.h"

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
        first_member_(static_cast<int>(first_row % batch.group)),
        rows_(static_cast<int>(gpu::min<int64_t>(kRows, sequence.rows() - first_row))),
        tokens_{static_cast<int>(first_row / batch.group),
                static_cast<int>((first_row + rows_ - 1) / batch.group) + 1},
        scale_(batch.scale * batch.q_descale.value_or(1, sequence.index, kv_head) *
               batch.k_descale.value_or(1, sequence.index, kv_head)) {}

  // Attends to the keys of `allowed` that these rows see; the others are never touched.
  GPU_DEVICE void attend(Span allowed) {
    const Span seen = sequence_.keys_seen_by_any(tokens_);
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
      apply_mask_and_bias(scores, first + warp_key(), end);
      softmax_.update(scores);
      accumulate(scores, count);
    }
    if constexpr (kKeyWarps > 1) gather_warps();
  }

  // Writes query i to token `first_token + i` and state `state` of `target`.
  GPU_DEVICE void write(const States& target, int64_t first_token, int state, bool with_sink) {
    if (!has_rows() || warp_key() > 0) return;
    const float v_descale = batch_.v_descale.value_or(1, sequence_.index, kv_head_);
    GPU_UNROLL
    for (int r = 0; r < gpu::kTileRows; ++r) {
      const Row row = row_at(lane_row(r));
      const float sink = with_sink ? batch_.sinks.value_or(-gpu::kInf, row.head) : -gpu::kInf;
      softmax_.raise_top(r, sink * kLog2E);
      const float total =
          gpu::reduce_row(softmax_.total[r], gpu::Sum{}) + Softmax::weight(sink * kLog2E, softmax_.top[r]);
      // A sink of -FLT_MAX overflows in base 2, but is still the LSE of an empty row.
      const float lse = total == 0 ? sink : (softmax_.top[r] + gpu::log2(total)) * kLn2;
      const float factor = total == 0 ? 0 : v_descale / total;
      if (lane_row(r) < rows_) write_row(target, first_token + row.query, row.head, state, r, factor, lse);
    }
  }

 private:
  struct Row {
    int query;
    int head;
  };

  // Rows past the last repeat it, so that their lanes compute something harmless.
  GPU_DEVICE Row row_at(int row) const {
    const int member = first_member_ + gpu::min(row, rows_ - 1);
    return {tokens_.begin + member / batch_.group, kv_head_ * batch_.group + member % batch_.group};
  }

  static GPU_DEVICE int warp_row() { return gpu::warp_id() % kRowWarps * kTile; }
  static GPU_DEVICE int warp_key() { return gpu::warp_id() / kRowWarps * kKeyTiles * kTile; }
  static GPU_DEVICE int lane_row(int r) { return warp_row() + gpu::tile_row(r); }
  GPU_DEVICE bool has_rows() const { return warp_row() < rows_; }

  static GPU_DEVICE gpu::SharedMatrix<T, kWidth> keys() { return {gpu::shared_memory<T>()}; }
  static GPU_DEVICE gpu::SharedMatrix<T, kWidth> values() {
    return {gpu::shared_memory<T>() + kKeys * kWidth};
  }

  GPU_DEVICE void load_queries() {
    stage_rows<kThreads>(keys(), batch_.q, rows_, [this](int r) {
      const Row row = row_at(r);
      return batch_.q.offset(sequence_.first_token + row.query, row.head);
    });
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
                         [&](int r) { return sequence_.locate(cache, first + r, kv_head_, tokens_); });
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

  // Turns dot products into base-2 logits, with -inf for what a row does not see.
  GPU_DEVICE void apply_mask_and_bias(Scores& scores, int first, int end) const {
    const Span inside = sequence_.keys_seen_by_all(tokens_);
    const bool plain = first >= inside.begin && first + kKeyTiles * kTile <= gpu::min(end, inside.end) &&
                       batch_.softcap == 0 && !batch_.alibi_slopes.table.present;
    GPU_UNROLL
    for (int r = 0; r < gpu::kTileRows; ++r) {
      if (plain) {
        GPU_UNROLL
        for (gpu::Accumulator& tile : scores) {
          GPU_UNROLL
          for (float& value : tile.at[r]) value *= scale_ * kLog2E;
        }
        continue;
      }
      const Row row = row_at(lane_row(r));
      const int position = sequence_.position_of_query(row.query);
      const float slope = batch_.alibi_slopes.value_or(0, sequence_.index, row.head);
      GPU_UNROLL
      for (int i = 0; i < kKeyTiles * gpu::kTileColumns; ++i) {
        float& value = scores[i / gpu::kTileColumns].at[r][i % gpu::kTileColumns];
        const int key = first + i / gpu::kTileColumns * kTile + gpu::tile_column(i % gpu::kTileColumns);
        value = key < end ? logit(value, row.query, position, slope, key) : -gpu::kInf;
      }
    }
  }

  GPU_DEVICE float logit(float dot, int query, int position, float slope, int key) const {
    const int key_position = sequence_.position_of_key(key);
    if (!sequence_.sees(query, position, key, key_position)) return -gpu::kInf;
    float x = dot * scale_;
    if (batch_.softcap > 0) x = batch_.softcap * gpu::tanh(x / batch_.softcap);
    const int distance = gpu::max(position - key_position, key_position - position);
    return (x - slope * static_cast<float>(distance)) * kLog2E;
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

  GPU_DEVICE void write_row(const States& target, int64_t token, int head, int state, int r, float factor,
                            float lse) const {
    const int64_t offset = target.out.offset(token, head, state);
    GPU_UNROLL
    for (int i = 0; i < kWidthTiles * gpu::kTileColumns; i += 2) {
      const float* sums = &softmax_.out[i / gpu::kTileColumns].at[r][i % gpu::kTileColumns];
      const float pair[2] = {sums[0] * factor, sums[1] * factor};
      const int column = i / gpu::kTileColumns * kTile + gpu::tile_column(i % gpu::kTileColumns);
      if (column < target.out.width) target.out.store<2>(offset, column, pair);
    }
    if (target.lse.present && gpu::tile_column(0) == 0) {
      target.lse.data.store(target.lse.offset(token, head, state), lse);
    }
  }

  const Batch& batch_;
  const Sequence& sequence_;
  int kv_head_;
  int first_member_;  // of the GQA group, in the block's first row
  int rows_;
  Span tokens_;
  float scale_;
  gpu::Operand q_[kWidthTiles] = {};
  Softmax softmax_;
};

}  // namespace attncheck::optimized
