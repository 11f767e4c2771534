// Loops over the scores that a lane holds: its share of 16 rows by kKeyTiles tiles of keys.
#pragma once

#include "optimized/gpu/tiles.h"

namespace attncheck::optimized {

// What a packed row of scores belongs to.
struct QueryHead {
  int query;  // in its request
  int head;
};

// The column of a lane's i-th score in a row, counted from the lane's first.
GPU_DEVICE int score_column(int i) {
  return i / gpu::kTileColumns * gpu::kTile + gpu::tile_column(i % gpu::kTileColumns) - gpu::tile_column(0);
}

// Calls visit(score, r, score_column(i)) for the i-th score in the lane's r-th row.
template <int kKeyTiles, class Visit>
GPU_DEVICE void for_each_score(gpu::Accumulator (&scores)[kKeyTiles], Visit visit) {
  GPU_UNROLL
  for (int i = 0; i < kKeyTiles * gpu::kTileColumns; ++i) {
    GPU_UNROLL
    for (int r = 0; r < gpu::kTileRows; ++r)
      visit(scores[i / gpu::kTileColumns].at[r][i % gpu::kTileColumns], r, score_column(i));
  }
}

// Calls visit(tile, n) on each tile in turn, moved to the first one's registers, so that a long step is
// compiled once and needs few registers of its own.
template <int kKeyTiles, class Visit>
GPU_DEVICE void for_each_tile(gpu::Accumulator (&scores)[kKeyTiles], Visit visit) {
  GPU_NO_UNROLL
  for (int n = 0; n < kKeyTiles; ++n) {
    gpu::Accumulator tile[1] = {scores[0]};
    visit(tile, n);
    GPU_UNROLL
    for (int i = 1; i < kKeyTiles; ++i) scores[i - 1] = scores[i];
    scores[kKeyTiles - 1] = tile[0];
  }
}

}  // namespace attncheck::optimized
