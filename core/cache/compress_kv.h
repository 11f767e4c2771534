// The arguments of `compress_kv`; docs/operations/compressed.md defines it.
#pragma once

#include "core/attention/paging.h"
#include "core/cache/entry_cache.h"
#include "core/cache/slots.h"

namespace attncheck {

// The first position whose row of the state a request still needs, when it has `cached` older tokens.
constexpr int64_t first_live_token(int64_t cached, int64_t ratio, bool overlap) {
  return ratio * std::max<int64_t>(0, cached / ratio - (overlap ? 1 : 0));
}

struct CompressKvArgs {
  static constexpr double kDefaultEps = 1e-6;

  struct Token {
    int64_t row;  // of x
    int64_t request;
    int64_t position;
  };

  Tensor x;                           // [T,w*d]
  std::optional<Tensor> scores;       // [T,w*d]
  std::optional<Tensor> score_bias;   // [M,w*d]
  std::optional<Tensor> norm_weight;  // [d]
  std::optional<Tensor> cos_sin;      // [n,r]
  Tensor state_cache;                 // f32 [pages,P,2*w*d]
  Tensor cu_seqlens_q;                // [B+1]
  Paging paging;                      // of the state
  std::optional<EntryCache> cache;
  SlotMapping mapping;  // with `cache`. Only the closing tokens' entries count: see closing_slots
  int64_t ratio = 1;    // M
  bool overlap = false;
  double eps = kDefaultEps;
  bool hadamard = false;
  DType out_dtype = DType::bf16;
  Params params;  // with defaults filled in

  static CompressKvArgs read(const Tensors& inputs, const Params& params);
  void check_values() const;
  std::vector<Output> outputs() const;

  int64_t tokens() const { return x.shape[0]; }
  int64_t width() const { return x.shape[1]; }  // w*d
  int64_t head_dim() const { return overlap ? width() / 2 : width(); }
  int64_t rope_dim() const { return cos_sin ? cos_sin->shape[1] : 0; }
  bool closes(const Token& token) const { return (token.position + 1) % ratio == 0; }
  int64_t group_start(const Token& token) const { return token.position / ratio * ratio; }

  // The rest read elements.
  int64_t queries(int64_t b) const { return cu_seqlens_q.integer(b + 1) - cu_seqlens_q.integer(b); }
  std::vector<Token> new_tokens() const;
  std::vector<Token> closing_tokens() const;
  SlotMapping closing_slots() const;  // with -1 for every other token
  std::byte* state_row(int64_t request, int64_t position) const {
    const Slot slot = paging.locate(request, position);
    return state_cache.at(slot.page, slot.offset);
  }
};

}  // namespace attncheck
