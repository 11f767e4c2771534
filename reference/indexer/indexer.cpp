#include "reference/indexer/indexer.h"

#include "core/error.h"
#include "reference/indexer/index_logits.h"
#include "reference/indexer/quantize.h"
#include "reference/indexer/topk.h"

namespace attncheck::reference {
namespace {

Tensor rounded_to_bf16(const Tensor& exact) {
  const Tensor flat = Tensor::zeros(DType::bf16, {exact.numel()});
  flat.write_row(flat.data, reinterpret_cast<const double*>(exact.data));
  return flat.reshaped(exact.shape);
}

Tensor stored(const IndexerArgs& a, const Tensor& k) {
  if (a.is_quantized())
    return write_index_cache({k, a.mapping, {a.cache, k.shape[1], a.page_size()}, a.scaling, {}});
  Tensor cache = a.cache.clone();
  for (const auto [token, slot] : a.mapping.stores())
    cache.select(0, slot / a.page_size()).select(0, slot % a.page_size()).copy_from(k.select(0, token));
  return cache;
}

}  // namespace

Projections projection_stage(const IndexerArgs& args, const ProjectionArithmetic& arithmetic,
                             const QueryNoise* noise) {
  Projections projected = index_project(args.used_projection(), arithmetic, noise);
  const double limit = largest(kBF16);
  for (const auto& [name, tensor] : {std::pair{"q", projected.q.value}, {"k", projected.k.value}}) {
    const auto* values = reinterpret_cast<const double*>(tensor.data);
    for (int64_t i = 0; i < tensor.numel(); ++i) {
      if (std::abs(values[i]) > limit)
        reject("the projection makes {}{} {:.3g}, which bf16 cannot hold", name,
               to_string(unravel(i, tensor.shape)), values[i]);
    }
  }
  return projected;
}

IndexLogitsArgs logits_stage(const IndexerArgs& args, const Tensor& q, const Tensor& weights,
                             const Tensor& cache) {
  return {q, weights, args.keys_in(cache), args.requests, {}, {}};
}

TopkArgs topk_stage(const IndexerArgs& args, const Tensor& logits) {
  std::vector<int64_t> lengths;
  for (const KeyWindow& window : args.windows()) lengths.push_back(window.end);
  lengths.resize(args.requests.cu_seqlens_q.integer(args.requests.paging.batch));
  return {.logits = logits.slice(0, 0, std::ssize(lengths)),
          .lengths = Tensor::of(DType::i64, lengths),
          .cu_seqlens_q = args.requests.cu_seqlens_q,
          .k = args.k};
}

Tensors indexer(const IndexerArgs& args) {
  const int64_t heads = args.project.heads();
  const int64_t d = args.project.head_dim();
  const Projections projected = projection_stage(args);
  Tensor q = rounded_to_bf16(projected.q.value);
  const Tensor& weights = projected.gate.value;
  Tensors out{{"cache", stored(args, rounded_to_bf16(projected.k.value))}};
  if (args.is_quantized()) {
    const Tensors quantized = quantize({q.reshaped({args.tokens(), heads * d}), args.scaling, d, {}});
    q = quantized.at("codes").reshaped(q.shape);
    const Tensor& scales = out["q_scales"] = quantized.at("scales");
    for (int64_t t = 0; t < args.tokens(); ++t) {
      for (int64_t h = 0; h < heads; ++h)
        weights.write(weights.at(t, h), weights.real(t, h) * scales.real(t, h));
    }
  }
  const Tensor logits = args.is_keys_only()
                            ? Tensor::full(DType::f64, {args.tokens(), args.requests.columns()}, -kInfinity)
                            : index_logits(logits_stage(args, q, weights, out.at("cache")));
  const Tensor chosen = topk(topk_stage(args, logits));
  const Tensor indices = Tensor::full(DType::i32, {args.tokens(), args.k}, -1);
  indices.slice(0, 0, chosen.shape[0]).copy_from(chosen);
  out.insert({{"indices", indices}, {"q_codes", q}, {"weights", weights}, {"logits", logits}});
  return out;
}

}  // namespace attncheck::reference
