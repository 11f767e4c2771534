// An attention call as its kernels see it. Every length is read from the device.
#pragma once

#include "core/attention/paging.h"
#include "optimized/attention/states.h"
#include "optimized/stage_rows.h"

namespace attncheck::optimized {

inline constexpr int kUnbounded = 1 << 30;  // a window that no distance exceeds

struct Batch {
  Rows q;  // [T,H,D]
  Rows k;  // [pages,P,Hk,D]
  Rows v;  // [pages,P,Hk,Dv]
  States output;
  Indices cu_seqlens_q;
  Indices key_offsets;  // cu_seqlens_k or kv_indptr
  Indices page_table;   // block_table or kv_indices
  Indices key_lengths;  // seq_lens or kv_last_page_len
  Indices positions;
  Table<const uint8_t> custom_mask;
  Reals q_descale;  // [B,Hk]
  Reals k_descale;
  Reals v_descale;
  Reals alibi_slopes;  // [B,H]
  Reals sinks;         // [H]
  KeyForm form;
  int requests;
  int page_size;
  int group;
  int window_left;
  int window_right;  // 0 when causal
  float scale;
  float softcap;
};

struct Span {
  int begin;
  int end;
};

// One request. Its rows for one KV head are packed: row i * group + g is query i in the group's g-th head.
class Sequence {
 public:
  int index;
  int first_token;
  int queries;
  int keys;

  GPU_DEVICE Sequence(const Batch& batch, int request)
      : index(request),
        first_token(batch.cu_seqlens_q(request)),
        queries(batch.cu_seqlens_q(request + 1) - first_token),
        keys(0),
        batch_(batch),
        first_entry_(batch.form == KeyForm::block_table ? 0 : batch.key_offsets(request)) {
    if (batch.form == KeyForm::block_table) {
      keys = batch.key_lengths(request);
    } else {
      keys = batch.key_offsets(request + 1) - first_entry_;
      if (batch.form == KeyForm::csr && keys > 0)
        keys = (keys - 1) * batch.page_size + batch.key_lengths(request);
    }
  }

  // The mask follows those of all earlier requests. Whole warps must call this before any test of visibility.
  GPU_DEVICE void find_mask() {
    if (!batch_.custom_mask.present) return;
    for (int b = gpu::lane_id(); b < index; b += gpu::kLanes) {
      const Sequence earlier(batch_, b);
      mask_start_ += int64_t{earlier.queries} * earlier.keys;
    }
    mask_start_ = gpu::reduce_lanes(mask_start_, gpu::Sum{});
  }

  GPU_DEVICE int64_t rows() const { return int64_t{queries} * batch_.group; }
  GPU_DEVICE bool is_irregular() const { return batch_.custom_mask.present || batch_.positions.present; }

  GPU_DEVICE int position_of_query(int i) const {
    return batch_.positions.present ? batch_.positions(first_token + i) : keys - queries + i;
  }

  GPU_DEVICE int position_of_key(int j) const {
    const int query = j - (keys - queries);
    return batch_.positions.present && query >= 0 ? batch_.positions(first_token + query) : j;
  }

  GPU_DEVICE bool sees(int query, int query_position, int key, int key_position) const {
    const int distance = query_position - key_position;
    if (distance > batch_.window_left || -distance > batch_.window_right) return false;
    return !batch_.custom_mask.present || batch_.custom_mask(mask_start_ + int64_t{query} * keys + key) != 0;
  }

  // No query of `tokens` sees a key outside this span. In a regular request, each key inside is seen.
  GPU_DEVICE Span keys_seen_by_any(Span tokens) const {
    if (batch_.positions.present) return {0, keys};
    return clamped(position_of_query(tokens.begin) - batch_.window_left,
                   position_of_query(tokens.end - 1) + batch_.window_right + 1);
  }

  GPU_DEVICE Span keys_seen_by_all(Span tokens) const {
    if (is_irregular()) return {0, 0};
    return clamped(position_of_query(tokens.end - 1) - batch_.window_left,
                   position_of_query(tokens.begin) + batch_.window_right + 1);
  }

  // A key that none of `tokens` sees may hold NaN, which a weight of 0 would not cancel: it is not loaded.
  GPU_DEVICE int64_t locate(const Rows& cache, int key, int kv_head, Span tokens) const {
    if (is_irregular() && !is_seen(key, tokens)) return kNoRow;
    if (batch_.form == KeyForm::ragged) return cache.offset(first_entry_ + key, 0, kv_head);
    const int entry = key / batch_.page_size;
    const int page = batch_.form == KeyForm::csr ? batch_.page_table(first_entry_ + entry)
                                                 : batch_.page_table(index, entry);
    return cache.offset(page, key - entry * batch_.page_size, kv_head);
  }

 private:
  GPU_DEVICE Span clamped(int begin, int end) const {
    begin = gpu::max(begin, 0);
    return {begin, gpu::max(begin, gpu::min(end, keys))};
  }

  GPU_DEVICE bool is_seen(int key, Span tokens) const {
    const int key_position = position_of_key(key);
    for (int i = tokens.end - 1; i >= tokens.begin; --i) {
      if (sees(i, position_of_query(i), key, key_position)) return true;
    }
    return false;
  }

  const Batch& batch_;
  int first_entry_;
  int64_t mask_start_ = 0;
};

}  // namespace attncheck::optimized
