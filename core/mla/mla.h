// The arguments of `mla_decode`, `mla_prefill` and `sparse_mla`; docs/operations/mla.md defines them.
#pragma once

#include <optional>
#include <vector>

#include "core/attention/attention.h"
#include "core/mla/listed_cache.h"

namespace attncheck {

inline const Names kMlaDecodeInputs{"q",          "q_nope",           "q_rope",    "cu_seqlens_q",
                                    "kv_cache",   "block_table",      "seq_lens",  "kv_indptr",
                                    "kv_indices", "kv_last_page_len", "q_descale", "kv_descale",
                                    "v_descale",  "custom_mask"};
inline const Names kMlaPrefillInputs{"q",          "cu_seqlens_q", "kv_cache",   "block_table",
                                     "seq_lens",   "kv_indptr",    "kv_indices", "kv_last_page_len",
                                     "kv_descale", "kv_b_proj"};
inline const Names kSparseMlaInputs{"q",         "kv_cache",    "indices",       "topk_length",
                                    "sinks",     "extra_cache", "extra_indices", "extra_length",
                                    "q_descale", "kv_descale"};

// Attention on one KV head: `k` views the cache's whole entries, and `v` their latents.
struct MlaArgs {
  AttentionArgs attention;          // its `q` is q_nope if there is a q_rope
  std::optional<Tensor> q_rope;     // [T,H,R]; mla_decode only
  std::optional<Tensor> kv_b_proj;  // [H*(Dn+Dv),C]; mla_prefill only
  int64_t chunk_tokens = 0;

  // These check names, types and shapes, and read no elements.
  static MlaArgs read_decode(const Tensors& inputs, const Params& params);
  static MlaArgs read_prefill(const Tensors& inputs, const Params& params);

  void check_values() const;
  std::vector<Output> outputs() const;

  int64_t latent_dim() const { return attention.v.shape[3]; }
  int64_t rope_dim() const { return attention.k.shape[3] - latent_dim(); }
  int64_t nope_dim() const { return q_rope ? latent_dim() : attention.head_dim() - rope_dim(); }
  int64_t head_dim_v() const {
    return kv_b_proj ? kv_b_proj->shape[0] / attention.heads() - nope_dim() : latent_dim();
  }
};

// It is its own first cache.
struct SparseMlaArgs : ListedCache {
  Tensor q;  // [T,H,C+R]
  std::optional<ListedCache> extra;
  std::optional<Tensor> sinks;       // [H]
  std::optional<Tensor> q_descale;   // [1,1]
  std::optional<Tensor> kv_descale;  // [1,1]
  double scale = 1;
  int64_t latent_dim = 0;
  DType out_dtype = DType::f32;
  Params params;  // with defaults filled in

  static SparseMlaArgs read(const Tensors& inputs, const Params& params);
  void check_values() const;
  std::vector<Output> outputs() const;

  int64_t tokens() const { return q.shape[0]; }
  int64_t heads() const { return q.shape[1]; }
  int64_t rope_dim() const { return q.shape[2] - latent_dim; }

  std::vector<const ListedCache*> lists() const {
    if (extra) return {this, &*extra};
    return {this};
  }

  // A token's keys are its first list, and then its second. These read elements.
  struct Key {
    const ListedCache* list;
    int64_t slot;  // negative if the key is skipped
  };
  int64_t keys(int64_t token) const { return listed(token) + (extra ? extra->listed(token) : 0); }
  Key key(int64_t token, int64_t j) const {
    const int64_t first = listed(token);
    return j < first ? Key{this, indices.integer(token, j)}
                     : Key{&*extra, extra->indices.integer(token, j - first)};
  }
};

}  // namespace attncheck
