// The rows of one block: which queries and heads they are, what they see, and where their results go.
#pragma once

#include "optimized/attention/batch.h"
#include "optimized/attention/online_softmax.h"
#include "optimized/attention/score_tiles.h"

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
        inside_(keys.keys_seen_by_all(tokens_)),
        factor_(batch.scale * batch.q_descale.value_or(1, keys.index, kv_head) *
                batch.k_descale.value_or(1, keys.index, kv_head)) {
    factor_ = batch.transforms.input_factor(factor_);
  }

  GPU_DEVICE int count() const { return count_; }
  GPU_DEVICE Span tokens() const { return tokens_; }
  GPU_DEVICE int query_at(int row) const { return row_at(row).query; }

  // Starts to copy these rows of `q`, as stage_rows does.
  template <int kThreads, class Matrix>
  GPU_DEVICE void stage(Matrix target, const Rows& q, int first_column = 0, Padding padding = {}) const {
    const auto locate = [&](int r) {
      const QueryHead row = row_at(r);
      return q.offset(keys_.first_token + row.query, row.head);
    };
    stage_rows<kThreads>(target, q, count_, locate, first_column, padding);
  }

  // Turns dot products with the keys from `first` on into base-2 logits, with -inf for what a row does not
  // see. Its three steps follow.
  template <int kKeyTiles>
  GPU_DEVICE void apply_mask_and_bias(gpu::Accumulator (&scores)[kKeyTiles], int warp_row, int first,
                                      int end) const {
    apply_scale(scores);
    if (!is_plain(first, kKeyTiles, end)) apply_features(scores, warp_row, first, end);
  }

  // This is not left to the exponential's multiply-add: the largest weight must be 1, however large its
  // logit.
  template <int kKeyTiles>
  GPU_DEVICE void apply_scale(gpu::Accumulator (&scores)[kKeyTiles]) const {
    for_each_score(scores, [&](float& value, int /*r*/, int /*column*/) { value *= factor_; });
  }

  GPU_DEVICE bool is_plain(int first, int tiles, int end) const {
    return is_interior(first, tiles, end) && batch_.transforms.are_off();
  }

  template <int kKeyTiles>
  GPU_DEVICE void apply_features(gpu::Accumulator (&scores)[kKeyTiles], int warp_row, int first,
                                 int end) const {
    const auto row_of = [&](int r) { return row_at(warp_row + gpu::tile_row(r)); };
    batch_.transforms.apply(scores, keys_, row_of, first, end);
    if (!is_interior(first, kKeyTiles, end)) apply_mask(scores, warp_row, first, end);
  }

  // Normalizes a warp's sums and stores them. The warp that has column 0 also stores the LSE.
  template <int kValueTiles>
  GPU_DEVICE void write(OnlineSoftmax<kValueTiles>& softmax, int warp_row, ColumnTiles columns,
                        const Destination& to) const {
    constexpr int kNeighbours = gpu::kTileColumns / gpu::kTileRows;  // of a lane's columns
    const States& target = to.states;
    const float v_descale = batch_.v_descale.value_or(1, keys_.index, kv_head_);
    GPU_UNROLL
    for (int r = 0; r < gpu::kTileRows; ++r) {
      const QueryHead row = row_at(warp_row + gpu::tile_row(r));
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
      for (int i = 0; i < kValueTiles * gpu::kTileColumns; i += kNeighbours) {
        const float* sums = &softmax.out[i / gpu::kTileColumns].at[r][i % gpu::kTileColumns];
        float values[kNeighbours];
        GPU_UNROLL
        for (int c = 0; c < kNeighbours; ++c) values[c] = sums[c] * factor;
        const int column =
            columns.first + i / gpu::kTileColumns * columns.step + gpu::tile_column(i % gpu::kTileColumns);
        if (column < target.out.width) target.out.store<kNeighbours>(offset, column, values);
      }
      if (target.lse.present && columns.first + gpu::tile_column(0) == 0)
        target.lse.data.store(target.lse.offset(token, row.head, to.state), lse);
    }
  }

 private:
  // Rows past the last repeat it, so that their lanes compute something harmless.
  GPU_DEVICE QueryHead row_at(int row) const {
    const int member = first_member_ + gpu::min(row, count_ - 1);
    return {tokens_.begin + member / batch_.group, kv_head_ * batch_.group + member % batch_.group};
  }

  GPU_DEVICE bool is_interior(int first, int tiles, int end) const {
    return first >= inside_.begin && first + tiles * gpu::kTile <= gpu::min(end, inside_.end);
  }

  template <int kKeyTiles>
  GPU_DEVICE void apply_mask(gpu::Accumulator (&scores)[kKeyTiles], int warp_row, int first, int end) const {
    static_assert(kKeyTiles * gpu::kTile <= 64);
    uint64_t seen[gpu::kTileRows];
    GPU_UNROLL
    for (int r = 0; r < gpu::kTileRows; ++r)
      seen[r] = seen_keys(query_at(warp_row + gpu::tile_row(r)), first + gpu::tile_column(0), end, kKeyTiles);
    for_each_score(scores, [&](float& value, int r, int column) {
      if ((seen[r] >> column & 1U) == 0) value = -gpu::kInf;
    });
  }

  // Bit j says whether the query sees key `first + j`, for this lane's columns of that many tiles. Where a
  // query surely sees a span of keys it sees no others; otherwise each key is tested.
  GPU_DEVICE uint64_t seen_keys(int query, int first, int end, int tiles) const {
    const auto before = [&](int key) { return (uint64_t{1} << gpu::min(gpu::max(key - first, 0), 63)) - 1; };
    const Span span = keys_.keys_seen_by_all({query, query + 1});
    if (span.begin < span.end) return before(gpu::min(span.end, end)) & ~before(span.begin);
    const int position = keys_.position_of_query(query);
    uint64_t seen = 0;
    GPU_NO_UNROLL
    for (int i = 0; i < tiles * gpu::kTileColumns; ++i) {
      const int key = first + score_column(i);
      if (key < end && keys_.sees(query, position, key, keys_.position_of_key(key)))
        seen |= uint64_t{1} << score_column(i);
    }
    return seen;
  }

  const Batch& batch_;
  const Keys& keys_;
  int kv_head_;
  int first_member_;  // of the GQA group, in the first row
  int count_;
  Span tokens_;
  Span inside_;   // the keys that every row sees
  float factor_;  // from a dot product to what LogitTransforms::apply takes
};

}  // namespace attncheck::optimized
