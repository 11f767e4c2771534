#include <fmt/core.h>

#include "bench/counts/subjects.h"

namespace attncheck::bench {
namespace {

Subject attention(const std::string& name, const AttentionShape& s, int slices, Bound bound) {
  const Totals t = totals_of(s.requests, s.page_size);
  return {name,
          [s] { return attention_case(s); },
          slices,
          bound,
          (t.queries * s.heads * 2 + t.keys * s.kv_heads * 2 * size_of(s.cache)) * s.head_dim + t.table_bytes,
          causal_pairs(s.requests) * s.heads * 2 * s.head_dim};
}

// Of 64 requests of 4,096 keys.
Subject decode(int64_t head_dim, DType cache) {
  return attention(fmt::format("decode/{}/{}", head_dim, name_of(cache)),
                   {.requests = Requests(64 / kSlices, {1, 4096}), .head_dim = head_dim, .cache = cache},
                   kSlices, Bound::bytes);
}

// One KV head of a model with 32 query heads.
Subject prefill(int64_t head_dim, int group) {
  return attention(fmt::format("prefill/{}/{}", head_dim, group == 1 ? "mha" : "gqa"),
                   {.requests = {{1024, 1024}}, .heads = group, .kv_heads = 1, .head_dim = head_dim},
                   32 / group, Bound::mmas);
}

}  // namespace

std::vector<Subject> attention_subjects() {
  return {decode(128, DType::bf16), decode(128, DType::e4m3fn),
          decode(64, DType::bf16),  decode(64, DType::e4m3fn),
          prefill(128, 4),          prefill(128, 1),
          prefill(64, 4),           prefill(64, 1)};
}

}  // namespace attncheck::bench
