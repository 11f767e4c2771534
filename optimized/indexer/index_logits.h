// The logits kernel, for `index_logits` and for the indexer.
#pragma once

#include "core/indexer/index_logits.h"
#include "optimized/common/call.h"
#include "optimized/indexer/index_cache.h"
#include "optimized/indexer/topk.h"

namespace attncheck::optimized {

// Keys on pages. Ragged keys are pages of one, in order, and have no table.
struct IndexKeys {
  Rows codes;                     // [pages,P,d], or [pages,P,d/2] of MXFP4
  Table<const std::byte> scales;  // [pages,P,4], or [pages,P,d/32] of MXFP4; or absent
  Indices block_table;            // [B,W]
  int page_size;
  bool shuffled;
  bool scales_in_words;  // a key has four bytes of scales, and they are aligned

  struct Place {
    int page;
    int offset;
  };

  IndexKeys(const KeyPages& keys, Indices table);

  GPU_DEVICE Place locate(int request, int key) const {
    if (!block_table.present) return {key, 0};
    return {block_table(request, key / page_size), key % page_size};
  }
  GPU_DEVICE int64_t row(Place place) const {
    return shuffled ? codes.offset(place.page, 0) + shuffled_key(place.offset, codes.width)
                    : codes.offset(place.page, place.offset);
  }
  GPU_DEVICE float scale(Place place) const {
    return scales.data.load<float>(scales.offset(place.page, place.offset));
  }
};

// Which keys each token scores: [ks, ke) where those are given, and else its request's, up to its position.
struct KeyWindows {
  Indices ks;
  Indices ke;
  Indices cu_seqlens_q;  // for paged keys
  Indices seq_lens;
  int requests = 0;
  bool from_ks = false;  // column 0 of the logits is key ks, not key 0
  int ratio = 1;         // tokens to a key, if the keys are a request's
};

// The keys of request b up to and including its token's own: none in padding, or at a negative position.
GPU_DEVICE int keys_up_to(const Indices& cu_seqlens_q, const Indices& seq_lens, int requests, int b,
                          int token) {
  return b == requests ? 0 : gpu::max(seq_lens(b) - (cu_seqlens_q(b + 1) - 1 - token), 0);
}

struct LogitsJob {
  TokenList list;
  Tensor q;                       // [T,H,d]
  std::optional<Tensor> weights;  // [T,H]
  IndexKeys keys;
  KeyWindows windows;
  Tensor logits;                  // [T,N]
  std::optional<Tensor> q_scale;  // [T,H,d/32], for MXFP4
};

void launch_index_logits(const LogitsJob& job, const Call& call);

}  // namespace attncheck::optimized
