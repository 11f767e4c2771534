#include "bench/counts/subjects.h"

namespace attncheck::bench {
namespace {

// MiniMax M3's index keys and queries are those of an attention with one KV head, in blocks of a page.
Subject block_scores(const char* name, const Requests& requests, Bound bound) {
  const AttentionShape s{.requests = requests, .heads = 4, .kv_heads = 1, .page_size = 128};
  const Totals t = totals_of(s.requests, s.page_size);
  const auto build = [s] {
    Tensors inputs = attention_case(s).inputs;
    inputs.erase("v_cache");
    inputs["k_cache"] = inputs["k_cache"].select(2, 0);
    return Case{"block_scores", {{"block", s.page_size}, {"local_blocks", int64_t{1}}}, inputs};
  };
  return {name,
          build,
          kSlices,
          bound,
          (t.queries * s.heads + t.keys) * s.head_dim * 2 + t.table_bytes,
          causal_pairs(s.requests) * s.heads * s.head_dim};
}

}  // namespace

// Of 64 requests of 16,384 keys; and of 32 chunks of 64 queries, after 2,048 keys.
std::vector<Subject> block_scores_subjects() {
  return {block_scores("block_scores/decode", Requests(64 / kSlices, {1, 16384}), Bound::bytes),
          block_scores("block_scores/4-drafts", Requests(64 / kSlices, {4, 16384}), Bound::bytes),
          block_scores("block_scores/prefill", {{64, 2048 + 64}}, Bound::mmas)};
}

}  // namespace attncheck::bench
