// Decode: few rows and many keys. A block takes 16 packed rows, so a GQA group reads its KV head once, and
// one split of the keys, with 16 keys of each tile to each warp. A second kernel merges the splits.
//
// Each request chooses its kernel and its splits from its own lengths.
#pragma once

#include "optimized/attention/attention.h"
#include "optimized/attention/flash.h"

namespace attncheck::optimized {

struct Splitting {
  int most_splits;
  int least_keys;  // in a split; a multiple of 16
  bool packed;     // partials are stored by token; otherwise decode_queries() are kept for each request
  States partials;

  struct Plan {
    Span keys;
    int keys_per_split;
    int splits;
    int64_t first_partial;
  };

  GPU_DEVICE Plan plan(const Batch& batch, const Sequence& sequence) const {
    const Span keys = sequence.keys_seen_by_any({0, sequence.queries});
    const int even = gpu::ceil_div(keys.end - keys.begin, most_splits * gpu::kTile) * gpu::kTile;
    const int size = gpu::max(even, least_keys);
    return {keys, size, gpu::max(1, gpu::ceil_div(keys.end - keys.begin, size)),
            packed ? sequence.first_token : int64_t{sequence.index} * decode_queries(batch.group)};
  }
};

// Three blocks fit on an H100's multiprocessor, each with three tiles in flight; on AMD, each with two.
constexpr FlashShape decode_shape(int width) {
  const int warps = width <= (gpu::kAsyncCopies ? 128 : 64) ? 4 : 2;
  return {.row_warps = 1,
          .row_tiles = 1,
          .key_warps = warps,
          .keys = warps * gpu::kTile,
          .stages = gpu::kAsyncCopies ? 2 : 1};
}

// Grid: (request, row tile and KV head; split). Blocks that read the same pages are neighbours.
template <class T, int kWidth>
struct Decode {
  using Block = FlashBlock<T, kWidth, decode_shape(kWidth)>;
  static constexpr const char* kName = "decode";
  static constexpr int kThreads = Block::kThreads;
  static constexpr int kSharedBytes = Block::kSharedBytes;
  static constexpr int kResidentBlocks = kWidth <= 128 ? kResidentDecodeBlocks : 1;

  Batch batch;
  Splitting splitting;
  Divisor row_tiles;
  Divisor kv_heads;

  GPU_DEVICE void operator()() const {
    const int tile = kv_heads.quotient(gpu::block_x());
    Sequence sequence(batch, row_tiles.quotient(tile));
    const int first_row = row_tiles.remainder(tile) * Block::kRows;
    if (sequence.queries > decode_queries(batch.group) || first_row >= sequence.rows()) return;
    const Splitting::Plan plan = splitting.plan(batch, sequence);
    const int split = gpu::block_y();
    if (split >= plan.splits) return;

    sequence.find_mask();
    Block block(batch, sequence, kv_heads.remainder(gpu::block_x()), first_row);
    const int begin = plan.keys.begin + split * plan.keys_per_split;
    block.attend({begin, begin + plan.keys_per_split});
    const bool alone = plan.splits == 1;
    block.write(alone ? batch.output : splitting.partials, alone ? sequence.first_token : plan.first_partial,
                split,
                /*with_sink=*/split == 0);
  }
};

// Grid: (request, KV head).
struct MergeSplits {
  static constexpr const char* kName = "merge_splits";
  static constexpr int kThreads = 128;
  static constexpr int kSharedBytes = 0;

  Batch batch;
  Splitting splitting;

  GPU_DEVICE void operator()() const {
    const Sequence sequence(batch, gpu::block_x());
    if (sequence.queries == 0 || sequence.queries > decode_queries(batch.group)) return;
    const Splitting::Plan plan = splitting.plan(batch, sequence);
    if (plan.splits == 1) return;
    const int chunks = batch.v.width / kChunk;
    for (int i = gpu::thread_id(); i < sequence.rows() * chunks; i += kThreads) {
      const int query = i / chunks / batch.group;
      merge_chunk(splitting.partials, plan.first_partial + query, plan.splits, batch.output,
                  sequence.first_token + query, gpu::block_y() * batch.group + i / chunks % batch.group,
                  i % chunks * kChunk);
    }
  }
};

}  // namespace attncheck::optimized
