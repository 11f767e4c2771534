// Prefill: a block takes 64 packed rows, 16 to each warp, and visits only the key tiles that they see.
#pragma once

#include "optimized/attention/attention.h"
#include "optimized/attention/flash.h"

namespace attncheck::optimized {

inline int64_t prefill_tiles(int64_t rows, int64_t requests) { return rows / kPrefillRows + requests; }

// Grid: (row tile, KV head, part of the keys). Request b's tiles start at first_tile(b), which leaves room
// for every request's last, partial tile, so the grid's size follows from T and B alone.
template <class T, int kWidth>
struct Prefill {
  using Block = FlashBlock<T, kWidth, 4, (kWidth > 128 ? 32 : 64)>;
  static_assert(Block::kRows == kPrefillRows);
  static constexpr const char* kName = "prefill";
  static constexpr int kThreads = Block::kThreads;
  static constexpr int kSharedBytes = Block::kSharedBytes;

  Batch batch;
  int64_t tiles;
  int least_queries;  // a request with fewer is left to decode
  int part_keys;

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
    if (sequence.queries < least_queries || first_row >= sequence.rows()) return;

    sequence.find_mask();
    Block block(batch, sequence, gpu::block_y(), first_row);
    const int part = gpu::block_z();
    block.attend({part * part_keys, (part + 1) * part_keys});
    block.write(batch.output, sequence.first_token, part, /*with_sink=*/part == 0);
  }
};

}  // namespace attncheck::optimized
