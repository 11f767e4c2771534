// The rows of one block: which queries and heads they are, what they see, and where their results go.
#pragma once

#include "optimized/attention/batch.h"
#include "optimized/attention/online_softmax.h"

namespace attncheck::optimized {

// Query i goes to token `first_token + i` and state `state` of `states`.
struct Destination {
  const States& states;
  int64_t first_token;
  int state;
  bool with_sink;
};

// A warp's i-th tile of the output starts at column first + i * step.
struct ColumnTiles {
  int first;
  int step;
};

// `Keys` is a Sequence, or a class that answers the same questions. A warp has the 16 rows from `warp_row`
// on.
template <class Keys>
class BlockRows {
 public:
  GPU_DEVICE BlockRows(const Batch& batch, const Keys& keys, int kv_head, int64_t first_row, int64_t end_row)
      : batch_(batch),
        keys_(keys),
        kv_head_(kv_head),
        first_member_(static_cast<int>(first_row % batch.group)),
        count_(static_cast<int>(end_row - first_row)),
        tokens_{static_cast<int>(first_row / batch.group), static_cast<int>((end_row - 1) / batch.group) + 1},
        scale_(batch.scale * batch.q_descale.value_or(1, keys.index, kv_head) *
               batch.k_descale.value_or(1, keys.index, kv_head)) {}

  GPU_DEVICE int count() const { return count_; }
  GPU_DEVICE Span tokens() const { return tokens_; }

  // Starts to copy these rows of `q`, as stage_rows does.
  template <int kThreads, class Matrix>
  GPU_DEVICE void stage(Matrix target, const Rows& q, int first_column = 0) const {
    const auto locate = [&](int r) {
      const Row row = row_at(r);
      return q.offset(keys_.first_token + row.query, row.head);
    };
    stage_rows<kThreads>(target, q, count_, locate, first_column);
  }

  // Turns dot products with the keys from `first` on into base-2 logits, with -inf for what a row does not
  // see.
  template <int kKeyTiles>
  GPU_DEVICE void apply_mask_and_bias(gpu::Accumulator (&scores)[kKeyTiles], int warp_row, int first,
                                      int end) const {
    const Span inside = keys_.keys_seen_by_all(tokens_);
    const bool plain = first >= inside.begin && first + kKeyTiles * gpu::kTile <= gpu::min(end, inside.end) &&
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
      const Row row = row_at(warp_row + gpu::tile_row(r));
      const int position = keys_.position_of_query(row.query);
      const float slope = batch_.alibi_slopes.value_or(0, keys_.index, row.head);
      GPU_UNROLL
      for (int i = 0; i < kKeyTiles * gpu::kTileColumns; ++i) {
        float& value = scores[i / gpu::kTileColumns].at[r][i % gpu::kTileColumns];
        const int key = first + i / gpu::kTileColumns * gpu::kTile + gpu::tile_column(i % gpu::kTileColumns);
        value = key < end ? logit(value, row.query, position, slope, key) : -gpu::kInf;
      }
    }
  }

  // Normalizes a warp's sums and stores them. The warp that has column 0 also stores the LSE.
  template <int kValueTiles>
  GPU_DEVICE void write(OnlineSoftmax<kValueTiles>& softmax, int warp_row, ColumnTiles columns,
                        const Destination& to) const {
    const States& target = to.states;
    const float v_descale = batch_.v_descale.value_or(1, keys_.index, kv_head_);
    GPU_UNROLL
    for (int r = 0; r < gpu::kTileRows; ++r) {
      const Row row = row_at(warp_row + gpu::tile_row(r));
      const float sink = to.with_sink ? batch_.sinks.value_or(-gpu::kInf, row.head) : -gpu::kInf;
      softmax.raise_top(r, sink * kLog2E);
      const float total =
          gpu::reduce_row(softmax.total[r], gpu::Sum{}) + softmax.weight(sink * kLog2E, softmax.top[r]);
      // A sink of -FLT_MAX overflows in base 2, but is still the LSE of an empty row.
      const float lse = total == 0 ? sink : (softmax.top[r] + gpu::log2(total)) * kLn2;
      const float factor = total == 0 ? 0 : v_descale / total;
      if (warp_row + gpu::tile_row(r) >= count_) continue;

      const int64_t token = to.first_token + row.query;
      const int64_t offset = target.out.offset(token, row.head, to.state);
      GPU_UNROLL
      for (int i = 0; i < kValueTiles * gpu::kTileColumns; i += 2) {
        const float* sums = &softmax.out[i / gpu::kTileColumns].at[r][i % gpu::kTileColumns];
        const float pair[2] = {sums[0] * factor, sums[1] * factor};
        const int column =
            columns.first + i / gpu::kTileColumns * columns.step + gpu::tile_column(i % gpu::kTileColumns);
        if (column < target.out.width) target.out.store<2>(offset, column, pair);
      }
      if (target.lse.present && columns.first + gpu::tile_column(0) == 0)
        target.lse.data.store(target.lse.offset(token, row.head, to.state), lse);
    }
  }

 private:
  struct Row {
    int query;
    int head;
  };

  // Rows past the last repeat it, so that their lanes compute something harmless.
  GPU_DEVICE Row row_at(int row) const {
    const int member = first_member_ + gpu::min(row, count_ - 1);
    return {tokens_.begin + member / batch_.group, kv_head_ * batch_.group + member % batch_.group};
  }

  GPU_DEVICE float logit(float dot, int query, int position, float slope, int key) const {
    const int key_position = keys_.position_of_key(key);
    if (!keys_.sees(query, position, key, key_position)) return -gpu::kInf;
    float x = dot * scale_;
    if (batch_.softcap > 0) x = batch_.softcap * gpu::tanh(x / batch_.softcap);
    const int distance = gpu::max(position - key_position, key_position - position);
    return (x - slope * static_cast<float>(distance)) * kLog2E;
  }

  const Batch& batch_;
  const Keys& keys_;
  int kv_head_;
  int first_member_;  // of the GQA group, in the first row
  int count_;
  Span tokens_;
  float scale_;
};

}  // namespace attncheck::optimized
