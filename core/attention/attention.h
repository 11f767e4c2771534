// The arguments of `attention`; docs/operations/attention.md defines it.
#pragma once

#include <optional>
#include <vector>

#include "core/arguments.h"
#include "core/attention/dense_axes.h"
#include "core/attention/logit_params.h"
#include "core/attention/paging.h"
#include "core/cache/kv_format.h"

namespace attncheck {

inline const Names kAttentionInputs{"q",
                                    "cu_seqlens_q",
                                    "k",
                                    "v",
                                    "cu_seqlens_k",
                                    "k_cache",
                                    "v_cache",
                                    "block_table",
                                    "seq_lens",
                                    "kv_indptr",
                                    "kv_indices",
                                    "kv_last_page_len",
                                    "q_descale",
                                    "k_descale",
                                    "v_descale",
                                    "alibi_slopes",
                                    "sinks",
                                    "custom_mask",
                                    "positions",
                                    "bias",
                                    "k_scale_cache",
                                    "v_scale_cache",
                                    "chosen",
                                    "spans",
                                    "out_scale"};

inline DType default_out_dtype(DType q_dtype) { return is_fp8(q_dtype) ? DType::bf16 : q_dtype; }

// Where a key and its value are stored, in tensors of [pages,P,Hk,.].
struct KeyPlace {
  const Tensor* k;
  const Tensor* v;
  Slot slot;
  int64_t pass = 0;  // which of a kernel's passes reads it
};

struct AttentionArgs : LogitParams {
  Tensor q;             // [T,H,D]
  Tensor cu_seqlens_q;  // [B+1]
  Tensor k;             // [pages,P,Hk,D], a view. With `caches`, it is no more than KvCache::view() says
  Tensor v;             // [pages,P,Hk,Dv]
  std::optional<KvCaches> caches;  // only if they have scales or stripes
  Paging paging;
  std::optional<Tensor> q_descale;     // [B,Hk], broadcast
  std::optional<Tensor> k_descale;     // [B,Hk]
  std::optional<Tensor> v_descale;     // [B,Hk]
  std::optional<Tensor> alibi_slopes;  // [B,H]
  std::optional<Tensor> sinks;         // [H]
  std::optional<Tensor> custom_mask;   // [sum of Lq*Lk], or [H,sum of Lq*Lk]
  std::optional<Tensor> bias;          // [1 or H,sum of Lq*Lk]
  std::optional<Tensor> positions;     // [T]
  std::optional<Tensor> chosen;        // [T,1 or Hk,k]
  std::optional<Tensor> spans;         // [B,m,2]
  std::optional<Tensor> out_scale;     // [1]

  double scale = 1;
  bool causal = false;
  bool top_left = false;      // query i is at position i
  int64_t window_left = -1;   // -1, or at most limits::kPosition * 2, which no distance exceeds
  int64_t window_right = -1;  // likewise
  int64_t chosen_block = 1;   // at most limits::kTokens, which holds any request whole
  int64_t chunk = 0;          // likewise; 0 is off
  int64_t chunks_back = 0;    // chunk * (chunks_back + 1) is at most limits::kTokens * 3
  bool heads_first = false;   // the caches were given as HND
  bool headless = false;      // or with no axis of heads
  DType out_dtype = DType::f32;
  int64_t num_splits = 0;
  int64_t mask_stride = 0;  // entries from one query's first to the next's, in the mask and the bias; 0 is Lk
  DenseAxes axes;
  Params params;  // with defaults filled in

  // Checks names, types and shapes. Reads no elements.
  static AttentionArgs read(const Tensors& inputs, const Params& params);

  // For an operation that is always causal, has read its `own` parameters, and `takes` some of attention's.
  static AttentionArgs read_causal(const Tensors& inputs, Params params, const Params& own,
                                   const Names& takes);

  // Checks lengths, tables and every number that the operation uses.
  void check_values() const;

  std::vector<Output> outputs() const;

  int64_t batch() const { return paging.batch; }
  int64_t tokens() const { return q.shape[0]; }
  int64_t heads() const { return q.shape[1]; }
  int64_t kv_heads() const { return k.shape[2]; }
  int64_t group() const { return heads() / kv_heads(); }
  int64_t head_dim() const { return q.shape[2]; }
  int64_t head_dim_v() const { return v.shape[3]; }

  // Where the keys and the values lie and how they are decoded, whatever their form.
  KvCache key_cache() const { return caches ? caches->k : KvCache::of_view(k); }
  KvCache value_cache() const { return caches ? caches->v : KvCache::of_view(v); }
  KvForm kv_form() const {
    return caches ? caches->k.form : KvForm{.layout = heads_first ? KvLayout::hnd : KvLayout::nhd};
  }

  bool has_head_lists() const { return chosen && chosen->shape[1] > 1; }
  bool has_head_mask() const { return custom_mask && custom_mask->rank() == 2; }
  bool has_head_bias() const { return bias && bias->shape[0] > 1; }
  bool heads_see_alike() const { return !has_head_mask() && !has_head_bias() && !has_head_lists(); }

  // Entry `pair` of the row that serves a query head.
  bool mask_at(int64_t head, int64_t pair) const {
    return (has_head_mask() ? custom_mask->integer(head, pair) : custom_mask->integer(pair)) != 0;
  }
  double bias_at(int64_t head, int64_t pair) const { return bias->real(has_head_bias() ? head : 0, pair); }
};

}  // namespace attncheck
