// The small kernels that arrange the indexer's work. Every length is read on the device.
#pragma once

#include "optimized/gpu/block.h"
#include "optimized/indexer/index_logits.h"

namespace attncheck::optimized {

// One block gives each token its length and its window of keys. If no request is longer than k, every window
// is empty, so nothing is gathered or scored.
struct PlanWindows {
  static constexpr const char* kName = "indexer_windows";
  static constexpr int kThreads = 256;
  static constexpr int kSharedBytes = gpu::kBlockScratchBytes<kThreads>;

  Indices cu_seqlens_q;
  Indices seq_lens;
  Table<int32_t> first_keys;  // [B+1], in the gathered keys
  Table<int32_t> lengths;     // [T]
  Table<int32_t> ks;
  Table<int32_t> ke;
  int requests;
  int tokens;
  int k;
  bool gathered;

  GPU_DEVICE int keys_seen(int b) const {
    return b < requests && cu_seqlens_q(b + 1) > cu_seqlens_q(b) ? seq_lens(b) : 0;
  }

  GPU_DEVICE void operator()() const {
    const auto scratch = gpu::shared_memory<int>();
    int longest = 0;
    for (int b = gpu::thread_id(); b < requests; b += kThreads) longest = gpu::max(longest, keys_seen(b));
    const bool scored = gpu::reduce_block<kThreads>(longest, gpu::Max{}, scratch) > k;

    for (int first = 0, total = 0; gathered && first <= requests; first += kThreads) {
      const int b = first + gpu::thread_id();
      const auto scan = gpu::scan_block<kThreads>(scored ? keys_seen(b) : 0, 0, gpu::Sum{}, scratch);
      if (b <= requests) first_keys.data.store(b, total + scan.exclusive);
      total += scan.total;
    }
    gpu::barrier();

    for (int token = gpu::thread_id(); token < tokens; token += kThreads) {
      const int b = find_request(cu_seqlens_q, requests, token);
      const int length = keys_up_to(cu_seqlens_q, seq_lens, requests, b, token);
      const int begin = gathered ? first_keys(b) : 0;
      lengths.data.store(token, length);
      ks.data.store(token, begin);
      ke.data.store(token, scored ? begin + length : begin);
    }
  }
};

// Copies the requests' keys from their pages into one ragged list, a word at a time.
struct GatherKeys {
  static constexpr const char* kName = "indexer_gather";
  static constexpr int kThreads = 128;
  static constexpr int kSharedBytes = 0;
  static constexpr int kKeys = 256;  // of a block

  IndexKeys from;
  Indices first_keys;
  gpu::Global<uint32_t> codes;  // [N,d/4]
  gpu::Global<float> scales;    // [N]
  int blocks_per_request;

  GPU_DEVICE void operator()() const {
    const int b = gpu::block_x() / blocks_per_request;
    const int begin = gpu::block_x() % blocks_per_request * kKeys;
    const int64_t first = first_keys(b);
    const int count = gpu::min(kKeys, first_keys(b + 1) - first_keys(b) - begin);
    const int words = from.codes.width / 4;
    for (int i = gpu::thread_id(); i < gpu::max(count, 0) * words; i += kThreads) {
      const int key = begin + i / words;
      const IndexKeys::Place place = from.locate(b, key);
      codes.store((first + key) * words + i % words,
                  from.codes.data.load<uint32_t>(from.row(place) + i % words * 4));
      if (i % words == 0) scales.store(first + key, from.scale(place));
    }
  }
};

// One block lists the tokens of each context-parallel rank, in the order in which it scores them, and then
// -1.
struct DealTokens {
  static constexpr const char* kName = "indexer_ranks";
  static constexpr int kThreads = 128;
  static constexpr int kSharedBytes = 0;

  Indices cu_seqlens_q;
  gpu::Global<int32_t> lists;  // [ranks,capacity]
  int requests;
  int ranks;
  int capacity;
  bool zigzag;

  GPU_DEVICE void operator()() const {
    const int rank = gpu::block_x();
    const gpu::Global<int32_t> list = lists + int64_t{rank} * capacity;
    int listed = 0;
    const auto append = [&](int first, int count, int step) {
      for (int i = gpu::thread_id(); i < count; i += kThreads) list.store(listed + i, first + i * step);
      listed += count;
    };
    for (int b = 0; zigzag && b < requests; ++b) {
      const int queries = cu_seqlens_q(b + 1) - cu_seqlens_q(b);
      const int size = queries / (2 * ranks);
      const int longer = queries % (2 * ranks);
      for (int half = 0; half < 2; ++half) {
        const int block = half == 0 ? rank : 2 * ranks - 1 - rank;
        append(cu_seqlens_q(b) + block * size + gpu::min(block, longer), size + (block < longer ? 1 : 0), 1);
      }
    }
    if (!zigzag) append(rank, gpu::ceil_div(cu_seqlens_q(requests) - rank, ranks), ranks);
    append(-1, capacity - listed, 0);
  }
};

}  // namespace attncheck::optimized
