// What attention does to a logit between the scale and the mask: softcap, and then ALiBi.
//
// No other file of the kernels names a transform. A new one needs a field whose default is off, a line in
// each of `of`, `are_off` and `apply`, and an entry in kContract if a contract must ask for it.
#pragma once

#include "core/attention/attention.h"
#include "optimized/attention/score_tiles.h"
#include "optimized/common/logarithms.h"
#include "optimized/common/tensors.h"

namespace attncheck::optimized {

struct LogitTransforms {
  // Their part of the contract of `attention`.
  static constexpr const char* kContract = R"({"supports": {"alibi_dtype": "any"}})";

  Reals alibi_slopes;  // [B,H]
  float softcap = 0;

  static LogitTransforms of(const AttentionArgs& args) {
    return {.alibi_slopes = Reals(args.alibi_slopes), .softcap = static_cast<float>(args.softcap)};
  }

  // If so, `apply` does nothing, and the main loop skips it.
  GPU_DEVICE bool are_off() const { return softcap == 0 && !alibi_slopes.table.present; }

  // Given the factor from a dot product to a logit, returns the one from a dot product to what `apply` takes:
  // a base-2 logit, or the argument of the softcap's tanh.
  GPU_DEVICE float input_factor(float scale) const { return softcap > 0 ? scale / softcap : scale * kLog2E; }

  // Leaves base-2 logits in `scores`, which are for the keys from `first` on. The request's keys stop at
  // `end`. `Keys` is a Sequence, and row_of(r) is the QueryHead of the lane's r-th row.
  template <int kKeyTiles, class Keys, class RowOf>
  GPU_DEVICE void apply(gpu::Accumulator (&scores)[kKeyTiles], const Keys& keys, RowOf row_of, int first,
                        int end) const {
    if (softcap > 0) apply_softcap(scores);
    if (alibi_slopes.table.present) apply_alibi(scores, keys, row_of, first, end);
  }

 private:
  template <int kKeyTiles>
  GPU_DEVICE void apply_softcap(gpu::Accumulator (&scores)[kKeyTiles]) const {
    const float cap = softcap * kLog2E;
    for_each_tile(scores, [&](gpu::Accumulator(&tile)[1], int /*n*/) {
      for_each_score(tile, [&](float& value, int /*r*/, int /*column*/) { value = cap * gpu::tanh(value); });
    });
  }

  template <int kKeyTiles, class Keys, class RowOf>
  GPU_DEVICE void apply_alibi(gpu::Accumulator (&scores)[kKeyTiles], const Keys& keys, RowOf row_of,
                              int first, int end) const {
    int positions[gpu::kTileRows];
    float slopes[gpu::kTileRows];
    GPU_UNROLL
    for (int r = 0; r < gpu::kTileRows; ++r) {
      const QueryHead row = row_of(r);
      positions[r] = keys.position_of_query(row.query);
      slopes[r] = alibi_slopes.value_or(0, keys.index, row.head) * kLog2E;
    }
    for_each_tile(scores, [&](gpu::Accumulator(&tile)[1], int n) {
      GPU_UNROLL
      for (int c = 0; c < gpu::kTileColumns; ++c) {
        const int key_position =
            keys.position_of_key(gpu::min(first + n * gpu::kTile + gpu::tile_column(c), end - 1));
        GPU_UNROLL
        for (int r = 0; r < gpu::kTileRows; ++r) {
          const int distance = positions[r] - key_position;
          tile[0].at[r][c] -= slopes[r] * static_cast<float>(gpu::max(distance, -distance));
        }
      }
    });
  }
};

}  // namespace attncheck::optimized
