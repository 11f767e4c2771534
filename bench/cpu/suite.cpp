#include "bench/cpu/suite.h"

#include <algorithm>

#include "bench/workloads.h"

namespace attncheck::bench {
namespace {

Workload attention(const char* name, const Requests& requests, const Names& peers, bool once = false) {
  const AttentionShape s{requests};
  return {name, [s] { return attention_case(s); }, 4.0 * s.heads * s.head_dim * causal_pairs(requests), peers,
          once};
}

Workload mla_decode(const MlaShape& s) {
  return {"mla_decode",
          [s] { return mla_decode_case(s); },
          2.0 * s.heads * (2 * s.latent_dim + s.rope_dim) * causal_pairs(s.requests),
          {"plain", "fused", "matmul"}};
}

Workload sparse_mla(const SparseShape& s) {
  return {"sparse_mla",
          [s] { return sparse_mla_case(s); },
          4.0 * s.tokens * s.heads * s.head_dim() * s.keys(),
          {"matmul"}};
}

Workload index_logits(const IndexShape& s) {
  return {"index_logits",
          [s] { return index_logits_case(s); },
          2.0 * s.heads * s.head_dim * causal_pairs(s.requests),
          {"plain"}};
}

Workload indexer(const IndexShape& s) {
  double flops = index_logits(s).flops;
  for (const Request& request : s.requests)
    flops += 2.0 * request.queries *
             (s.heads * s.head_dim * s.q_latent_dim + (s.heads + s.head_dim) * s.hidden_dim);
  return {"indexer", [s] { return indexer_case(s); }, flops, {"plain"}};
}

Workload topk(const char* name, const TopkShape& s) {
  return {name, [s] { return topk_case(s); }, 0, {"plain"}};
}

}  // namespace

std::vector<Workload> workloads(bool smoke) {
  const auto size = [&](int64_t full) { return smoke ? full / 64 + 1 : full; };
  const auto batch = [&](int64_t count, int64_t queries, int64_t keys) {
    return Requests(smoke ? std::min<int64_t>(count, 2) : count, {size(queries), size(keys)});
  };
  const auto joined = [](std::initializer_list<Requests> parts) {
    Requests all;
    for (const Requests& part : parts) all.insert(all.end(), part.begin(), part.end());
    return all;
  };
  const Requests mixed =
      joined({batch(12, 1, 1500), batch(1, 256, 2048), batch(1, 77, 77), batch(1, 5, 900)});
  const IndexShape index{.requests = joined({batch(16, 1, 16384), batch(1, 64, 8192)}),
                         .hidden_dim = size(7168),
                         .q_latent_dim = size(1536),
                         .k = size(2048)};
  return {attention("decode", batch(32, 1, 2048), {"plain", "fused", "matmul"}),
          attention("decode_10x_keys", batch(32, 1, 20480), {}),
          attention("mixed", mixed, {"plain", "fused", "matmul"}),
          attention("prefill", batch(1, 2048, 2048), {"plain", "fused"}),
          attention("long_prefill", batch(1, 512, 131072), {}, true),
          mla_decode({batch(32, 1, 4096)}),
          sparse_mla({size(128), {{CacheFormat::v4, 128}, {CacheFormat::v4, 512}}, 64}),
          index_logits(index),
          indexer(index),
          topk("topk", {size(256), size(65536), size(2048)}),
          topk("topk_clustered", {size(256), size(65536), size(2048), true})};
}

}  // namespace attncheck::bench
