// An attention call as its kernels see it. Every length is read from the device.
#pragma once

#include "core/attention/attention.h"
#include "optimized/attention/logit_transforms.h"
#include "optimized/attention/states.h"
#include "optimized/common/divisor.h"
#include "optimized/common/stage_rows.h"

namespace attncheck::optimized {

inline constexpr int kUnbounded = 1 << 30;  // a window that no distance exceeds

// Under context parallelism, the keys are one rank's share of the contexts, which the queries follow.
struct Shard {
  Indices context_lens;  // [B]; absent otherwise
  int ranks = 1;
  int rank = 0;
  Divisor interleave;

  GPU_DEVICE bool present() const { return context_lens.present; }

  GPU_DEVICE int position_of(int key) const {
    return (interleave.quotient(key) * ranks + rank) * interleave.value() + interleave.remainder(key);
  }

  GPU_DEVICE int keys_before(int position) const {
    const int run = interleave.quotient(position);
    const int owner = run % ranks;
    return (run / ranks + (owner > rank ? 1 : 0)) * interleave.value() +
           (owner == rank ? interleave.remainder(position) : 0);
  }
};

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
  LogitTransforms transforms;
  Reals sinks;  // [H]
  KeyForm form = KeyForm::ragged;
  int requests = 0;
  int page_size = 1;
  Divisor by_page_size;
  int group = 1;
  int mask_stride = 0;  // or at least every request's number of keys
  int window_left = kUnbounded;
  int window_right = kUnbounded;  // 0 when causal
  bool fixed_tiles =
      false;  // tiles of keys do not start where a left window does, but where they would without it
  float scale = 1;
  Shard shard;

  void set_paging(const Paging& paging) {
    key_offsets = Indices(paging.offsets);
    page_table = Indices(paging.table);
    key_lengths = Indices(paging.lengths);
    form = paging.form;
    requests = static_cast<int>(paging.batch);
    page_size = static_cast<int>(paging.page_size);
    by_page_size = Divisor(paging.page_size);
  }
};

// All but the keys, the values and the mask.
inline Batch batch_of_queries(const AttentionArgs& args, const States& output) {
  const auto window = [](int64_t size) {
    return size < 0 ? kUnbounded : static_cast<int>(gpu::min<int64_t>(size, kUnbounded));
  };
  Batch batch{.q = Rows(args.q),
              .output = output,
              .cu_seqlens_q = Indices(args.cu_seqlens_q),
              .positions = Indices(args.positions),
              .q_descale = Reals(args.q_descale),
              .k_descale = Reals(args.k_descale),
              .v_descale = Reals(args.v_descale),
              .transforms = LogitTransforms::of(args),
              .sinks = Reals(args.sinks),
              .group = static_cast<int>(args.group()),
              .mask_stride = static_cast<int>(args.mask_stride),
              .window_left = window(args.window_left),
              .window_right = args.causal && !args.custom_mask ? 0 : window(args.window_right),
              .scale = static_cast<float>(args.scale)};
  batch.set_paging(args.paging);
  return batch;
}

inline Batch batch_of(const AttentionArgs& args, const States& output) {
  Batch batch = batch_of_queries(args, output);
  batch.k = Rows(args.k);
  batch.v = Rows(args.v);
  batch.custom_mask = Table<const uint8_t>(args.custom_mask);
  return batch;
}

inline Batch batch_of(const AttentionArgs& args, const Call& call) {
  return batch_of(args, output_states(call));
}

// The last request for which `holds` is true, as it must be for all before. Each lane tries one, so 1,024
// take two rounds.
template <class Holds>
GPU_DEVICE int last_request_where(const Batch& batch, Holds holds) {
  int request = 0;
  for (int left = batch.requests; left > 1;) {
    const int step = gpu::ceil_div(left, gpu::kLanes);
    const int tried = request + gpu::lane_id() * step;
    const bool reached = tried < request + left && holds(tried);
    const int passed = gpu::uniform(gpu::reduce_lanes(reached ? tried - request : 0, gpu::Max{}));
    request += passed;
    left = gpu::min(step, left - passed);
  }
  return request;
}

struct Span {
  int begin;
  int end;
};

// Where a key stands in a cache; by default, nowhere. Only `in` looks at the page, which may be a load under
// way.
struct KeyPlace {
  int page = 0;
  int slot = -1;

  GPU_DEVICE int64_t in(const Rows& cache, int kv_head) const {
    return slot < 0 ? kNoRow : cache.offset(page, slot, kv_head);
  }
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
    first_position_ = batch.shard.present() ? batch.shard.context_lens(request) : keys - queries;
  }

  // The same request, for a batch that gpu::reload_args gave.
  GPU_DEVICE Sequence(const Sequence& same, const Batch& batch)
      : index(same.index),
        first_token(same.first_token),
        queries(same.queries),
        keys(same.keys),
        batch_(batch),
        first_entry_(same.first_entry_),
        first_position_(same.first_position_),
        mask_start_(same.mask_start_) {}

  GPU_DEVICE int mask_stride() const { return gpu::max(batch_.mask_stride, keys); }

  // The entries that all earlier requests have in a mask. Whole warps must call this.
  GPU_DEVICE int64_t pairs_before() const {
    int64_t pairs = 0;
    GPU_NO_UNROLL
    for (int b = gpu::lane_id(); b < index; b += gpu::kLanes) {
      const Sequence earlier(batch_, b);
      pairs += int64_t{earlier.queries} * earlier.mask_stride();
    }
    return gpu::reduce_lanes(pairs, gpu::Sum{});
  }

  // Whole warps must call this before any test of visibility.
  GPU_DEVICE void find_mask() {
    if (batch_.custom_mask.present) mask_start_ = pairs_before();
  }

  GPU_DEVICE int64_t rows() const { return int64_t{queries} * batch_.group; }
  GPU_DEVICE bool is_irregular() const { return batch_.custom_mask.present || batch_.positions.present; }

  GPU_DEVICE int position_of_query(int i) const {
    return batch_.positions.present ? batch_.positions(first_token + i) : first_position_ + i;
  }

  GPU_DEVICE int position_of_key(int j) const {
    if (batch_.shard.present()) return batch_.shard.position_of(j);
    const int query = j - first_position_;
    return batch_.positions.present && query >= 0 ? batch_.positions(first_token + query) : j;
  }

  GPU_DEVICE bool sees(int query, int query_position, int key, int key_position) const {
    const int distance = query_position - key_position;
    if (distance > batch_.window_left || -distance > batch_.window_right) return false;
    return !batch_.custom_mask.present ||
           batch_.custom_mask(mask_start_ + int64_t{query} * mask_stride() + key) != 0;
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
  GPU_DEVICE KeyPlace find(int key, Span tokens) const {
    if ((is_irregular() || batch_.fixed_tiles) && !is_seen(key, tokens)) return {};
    return place_of(key);
  }

  GPU_DEVICE KeyPlace place_of(int key) const {
    if (batch_.form == KeyForm::ragged) return {first_entry_ + key, 0};
    const int entry = batch_.by_page_size.quotient(key);
    const Indices& table = batch_.page_table;
    const int64_t at =
        batch_.form == KeyForm::csr ? table.offset(first_entry_ + entry) : table.offset(index, entry);
    return {table.data.load(at), batch_.by_page_size.remainder(key)};
  }

  GPU_DEVICE int64_t locate(const Rows& cache, int key, int kv_head, Span tokens) const {
    return find(key, tokens).in(cache, kv_head);
  }

 private:
  // The keys at these positions.
  GPU_DEVICE Span clamped(int begin, int end) const {
    begin = gpu::max(begin, 0);
    if (batch_.shard.present()) {
      begin = batch_.shard.keys_before(begin);
      end = batch_.shard.keys_before(end);
    }
    return {begin, gpu::max(begin, gpu::min(end, keys))};
  }

  GPU_DEVICE bool is_seen(int key, Span tokens) const {
    GPU_NO_UNROLL
    for (int i = tokens.end - 1; i >= tokens.begin; --i) {
      if (sees(i, position_of_query(i), key, position_of_key(key))) return true;
    }
    return false;
  }

  const Batch& batch_;
  int first_entry_;
  int first_position_ = 0;  // of the queries
  int64_t mask_start_ = 0;
};

}  // namespace attncheck::optimized
