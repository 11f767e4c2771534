// Prefill: a block takes 128 packed rows, 32 to each warp, and visits only the key tiles that they see. Heads
// above 128 leave registers for half as many rows.
#pragma once

#include "optimized/attention/attention.h"
#include "optimized/attention/flash.h"

namespace attncheck::optimized {

// AMD has shared memory for two blocks only with the shorter tiles.
constexpr FlashShape prefill_shape(int width) {
  return {.row_warps = 4,
          .row_tiles = prefill_rows(width) / 4 / gpu::kTile,
          .key_warps = 1,
          .keys = width <= (gpu::kAsyncCopies ? 128 : 64) ? 64 : 32,
          .stages = 1};
}

// Grid: (row tile and KV head, part of the keys).
template <class T, int kWidth>
struct Prefill {
  using Block = FlashBlock<T, kWidth, prefill_shape(kWidth)>;
  static constexpr const char* kName = "prefill";
  static constexpr int kThreads = Block::kThreads;
  static constexpr int kSharedBytes = Block::kSharedBytes;
  static constexpr int kResidentBlocks = kWidth <= 128 ? kResidentPrefillBlocks : 1;

  Batch batch;
  Divisor kv_heads;
  Divisor least_queries;  // a request with fewer is left to decode
  int part_keys;
  int64_t tiles;

  // The tiles that come before a request. This leaves room for a last, partial one in each request that can
  // be long enough, so the grid's size follows from T and B alone, and is small for a batch of decodes.
  GPU_HOST_DEVICE int64_t tiles_before(int request, int first_token) const {
    return int64_t{first_token} * batch.group / Block::kRows +
           gpu::min(request, least_queries.quotient(first_token));
  }

  GPU_DEVICE int find_request(int64_t tile) const {
    return last_request_where(batch, [&](int b) { return tiles_before(b, batch.cu_seqlens_q(b)) <= tile; });
  }

  GPU_DEVICE void operator()() const {
    // Late causal tiles take longest, so those of all heads start first.
    const int64_t tile = tiles - 1 - kv_heads.quotient(gpu::block_x());
    Sequence sequence(batch, find_request(tile));
    const int64_t first_row = (tile - tiles_before(sequence.index, sequence.first_token)) * Block::kRows;
    if (sequence.queries < least_queries.value() || first_row >= sequence.rows()) return;

    sequence.find_mask();
    Block block(batch, sequence, kv_heads.remainder(gpu::block_x()), first_row);
    const int part = gpu::block_y();
    block.attend({part * part_keys, (part + 1) * part_keys});
    block.write(batch.output, sequence.first_token, part, /*with_sink=*/part == 0);
  }
};

}  // namespace attncheck::optimized
