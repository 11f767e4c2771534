// Prefill: a block takes 64 packed rows, 16 to each warp, and visits only the key tiles that they see.
#pragma once

#include "optimized/attention/decode.h"

namespace attncheck::optimized {

// Grid: (row tile, KV head). Request b's tiles start at first_tile(b), which leaves room for every request's
// last, partial tile, so the grid's size follows from T and B alone.
template <class T, int kWidth>
struct Prefill {
  using Block = FlashBlock<T, kWidth, 4, (kWidth > 128 ? 32 : 64)>;
  static constexpr const char* kName = "prefill";
  static constexpr int kThreads = Block::kThreads;
  static constexpr int kSharedBytes = Block::kSharedBytes;

  Batch batch;
  int64_t tiles;

  static int64_t tiles_for(int64_t rows, int64_t requests) { return rows / Block::kRows + requests; }

  GPU_DEVICE int64_t first_tile(int request) const {
    return int64_t{batch.cu_seqlens_q(request)} * batch.group / Block::kRows + request;
  }

  GPU_DEVICE void operator()() const {
    const int64_t tile = tiles - 1 - gpu::block_x();  // late causal tiles take longest, so they start first
    int request = 0;
    for (int past = batch.requests; past - request > 1;) {
      const int middle = (request + past) / 2;
      if (first_tile(middle) <= tile) {
        request = middle;
      } else {
        past = middle;
      }
    }
    Sequence sequence(batch, request);
    const int64_t first_row = (tile - first_tile(request)) * Block::kRows;
    if (sequence.queries <= decode_queries(batch.group) || first_row >= sequence.rows()) return;

    sequence.find_mask();
    Block block(batch, sequence, gpu::block_y(), first_row);
    block.attend({0, sequence.keys});
    block.write(batch.output, sequence.first_token, 0, /*with_sink=*/true);
  }
};

}  // namespace attncheck::optimized
