// Turns a spec of latent attention into tensors.
#include <cmath>

#include "core/keyed_random.h"
#include "harness/ops/mla/mla_spec.h"

namespace attncheck {
namespace {

Tensor take(Tensors& tensors, const std::string& name) { return std::move(tensors.extract(name).mapped()); }

// Two tensors of rank 3, side by side.
Tensor joined(const Tensor& left, const Tensor& right) {
  const int64_t width = left.shape[2] + right.shape[2];
  Tensor both = Tensor::zeros(left.dtype, {left.shape[0], left.shape[1], width});
  both.slice(2, 0, left.shape[2]).copy_from(left);
  both.slice(2, left.shape[2], width).copy_from(right);
  return both;
}

// Keys and values come out as large as the latents. In the comb family each value channel takes only the
// latent channels of one residue, so that the output still shows the weights.
Tensor projection_of(const MlaSpec& s) {
  const int64_t width = s.nope_dim + s.head_dim_v;
  Tensor projection = Tensor::zeros(s.attention.dtype, {s.attention.group * width, s.latent_dim});
  const double deviation = 1 / std::sqrt(static_cast<double>(s.latent_dim));
  std::vector<double> row(s.latent_dim);
  for (int64_t n = 0; n < projection.shape[0]; ++n) {
    const int64_t head = n / width;
    const int64_t channel = n % width - s.nope_dim;  // of the value, if not negative
    const KeyedRandom random = KeyedRandom(s.attention.seed)("kv_b_proj")[head][channel];
    const bool comb = s.attention.family == Family::comb && channel >= 0;
    for (int64_t c = 0; c < s.latent_dim; ++c) {
      row[c] = !comb                                  ? deviation * random[c].normal()
               : (c + head) % s.head_dim_v == channel ? random[c].uniform(0.5, 1.5)
                                                      : 0;
    }
    projection.write_row(projection.at(n), row.data());
  }
  return projection;
}

// With four significant bits, a descale's products with FP8 codes are exact in 16 bits, and widen no bound.
void shorten(const Tensor& descale) {
  const double step = std::ldexp(1.0, std::ilogb(descale.real(0)) - 3);
  descale.write(descale.data, std::round(descale.real(0) / step) * step);
}

}  // namespace

Case MlaSpec::build_tensors(const Contract& contract) const {
  AttentionSpec whole = attention;
  whole.head_dim = (nope_dim > 0 ? nope_dim : latent_dim) + rope_dim;
  whole.head_dim_v = latent_dim;
  whole.values_are_keys = true;
  Contract renamed = contract;
  Names& finite = renamed.finite_unused;
  if (contains(finite, "kv_cache")) finite.insert(finite.end(), {"k_cache", "v_cache"});
  if (contains(finite, "q_nope") || contains(finite, "q_rope")) finite.emplace_back("q");
  Case c = whole.build(renamed);

  Tensors& in = c.inputs;
  const Tensor k = take(in, "k_cache").select(2, 0);
  const Tensor v = take(in, "v_cache").select(2, 0);
  const bool steered = attention.family == Family::needle || attention.family == Family::shifted;
  in["kv_cache"] = rope_dim == 0 && nope_dim == 0 && steered ? k.clone() : joined(v, k.slice(2, 0, rope_dim));
  const Tensor q = take(in, "q");
  const Tensor q_nope = q.slice(2, rope_dim, whole.head_dim);
  const Tensor q_rope = q.slice(2, 0, rope_dim);
  if (split_q) {
    in["q_nope"] = q_nope.clone();
    in["q_rope"] = q_rope.clone();
  } else {
    in["q"] = joined(q_nope, q_rope);
  }
  if (in.contains("k_descale")) in["kv_descale"] = take(in, "k_descale");
  if (!v_descale) in.erase("v_descale");
  c.params = {
      {"scale", c.params.at("scale")}, {"latent_dim", latent_dim}, {"out_dtype", c.params.at("out_dtype")}};
  return c;
}

Case MlaSpec::build(const Contract& contract) const {
  Case c = build_tensors(contract);
  c.params["causal"] = attention.causal;
  if (nope_dim > 0) {
    c.params["chunk_tokens"] = chunk_tokens;
    c.inputs["kv_b_proj"] = projection_of(*this);
    c.inputs.erase("q_descale");
    if (c.inputs.contains("kv_descale") && (attention.family == Family::shifted || attention.seed % 2 == 0))
      shorten(c.inputs.at("kv_descale"));
  } else {
    c.params["num_splits"] = attention.num_splits;
    if (attention.window_left >= 0) c.params["window_left"] = attention.window_left;
  }
  return c;
}

}  // namespace attncheck
