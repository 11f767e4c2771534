// The arguments of `mla_decode`, `mla_prefill` and `sparse_mla`; docs/operations/mla.md defines them.
#pragma once

#include <optional>
#include <vector>

#include "core/attention/attention.h"
#include "core/cache/packed_entry.h"

namespace attncheck {

inline const Names kMlaDecodeInputs{"q",          "q_nope",           "q_rope",    "cu_seqlens_q",
                                    "kv_cache",   "block_table",      "seq_lens",  "kv_indptr",
                                    "kv_indices", "kv_last_page_len", "q_descale", "kv_descale",
                                    "v_descale",  "custom_mask"};
inline const Names kMlaPrefillInputs{"q",          "cu_seqlens_q", "kv_cache",   "block_table",
                                     "seq_lens",   "kv_indptr",    "kv_indices", "kv_last_page_len",
                                     "kv_descale", "kv_b_proj"};
inline const Names kSparseMlaInputs{"q", "kv_cache", "indices", "topk_length", "sinks"};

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

struct SparseMlaArgs {
  Tensor q;                           // [T,H,C+R]
  Tensor kv_cache;                    // [pages,P,C+R], or [pages,P,bytes] if packed
  Tensor indices;                     // [T,k]
  std::optional<Tensor> topk_length;  // [T]
  std::optional<Tensor> sinks;        // [H]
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
  int64_t page_size() const { return kv_cache.shape[1]; }
  int64_t topk() const { return indices.shape[1]; }
  bool is_packed() const { return kv_cache.dtype == DType::u8; }
  PackedEntry layout() const { return {latent_dim, rope_dim()}; }

  // How many entries of a token's list count. It reads an element.
  int64_t listed(int64_t token) const { return topk_length ? topk_length->integer(token) : topk(); }
  std::byte* entry(int64_t slot) const { return kv_cache.at(slot / page_size(), slot % page_size()); }
};

}  // namespace attncheck
