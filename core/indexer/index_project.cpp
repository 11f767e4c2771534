#include "core/indexer/index_project.h"

#include "core/error.h"
#include "core/indexer/hadamard.h"

namespace attncheck {
namespace {

Rope read_rope(Arguments& in, int64_t head_dim) {
  Rope rope;
  in.require("rope_dim");
  rope.dim = in.integer("rope_dim", 0, 0);
  if (rope.dim % 2 != 0 || rope.dim > head_dim)
    reject("parameter 'rope_dim' is {}, but must be even and at most the head size, {}", rope.dim, head_dim);
  rope.interleaved = in.choice("rope_style", "neox", {"neox", "interleaved"}) == "interleaved";
  rope.theta = in.real("rope_theta", rope.theta);
  if (rope.theta <= 1) reject("parameter 'rope_theta' is {}, but must be above 1", rope.theta);
  rope.yarn_factor = in.real("yarn_factor", 1, 1);
  const bool yarn = rope.yarn_factor > 1;
  if (yarn) in.require("yarn_original_len");
  rope.yarn_original_len = in.integer("yarn_original_len", 0, yarn ? 1 : 0);
  return rope;
}

void read_hidden(const Arguments& in, IndexProjectArgs& a) {
  a.hidden = in.tensor("hidden", {a.q_latent.dtype, DType::e4m3fn, DType::e4m3fnuz, DType::e5m2},
                       {{"T", a.q_latent.shape[0]}, {"E"}});
  expect_size("the width of hidden", a.hidden_dim(), 1, kWidestRow);
  a.hidden_scale = in.optional_tensor("hidden_scale", {DType::f32}, {{"T", a.tokens()}, {"groups"}});
  if (!a.hidden_scale) return;
  if (!is_fp8(a.hidden.dtype))
    reject("hidden is {}, but only FP8 takes a hidden_scale", name_of(a.hidden.dtype));
  const int64_t groups = a.hidden_scale->shape[1];
  if (groups == 0 || a.hidden_dim() % groups != 0) {
    reject("hidden_scale has {}, but their number must divide the width of hidden, {}",
           count_of(groups, "group"), a.hidden_dim());
  }
}

}  // namespace

IndexProjectArgs IndexProjectArgs::read(const Tensors& inputs, const Params& params) {
  Arguments in(inputs, params, kInputs, kParams);
  return read(in);
}

IndexProjectArgs IndexProjectArgs::read(Arguments& in) {
  IndexProjectArgs a;
  a.q_latent = in.tensor("q_latent", kOutputTypes, {{"T"}, {"Q"}});
  expect_size("the number of tokens", a.q_latent.shape[0], 0, limits::kTokens);
  expect_size("the width of q_latent", a.latent_dim(), 1, kWidestRow);
  read_hidden(in, a);
  a.positions = in.tensor("positions", kIndexTypes, {{"T", a.tokens()}});

  const DType dtype = a.q_latent.dtype;
  const DTypes that_or_f32 = dtype == DType::f32 ? DTypes{dtype} : DTypes{dtype, DType::f32};
  a.wk = in.tensor("wk", {dtype}, {{"d"}, {"E", a.hidden_dim()}});
  expect_size("the head size", a.head_dim(), 1, limits::kHeadDim);
  a.w_gate = in.tensor("w_gate", that_or_f32, {{"H"}, {"E", a.hidden_dim()}});
  expect_size("the number of heads", a.heads(), 1, limits::kHeads);
  a.wq = in.tensor("wq", {dtype}, {{"H*d", a.heads() * a.head_dim()}, {"Q", a.latent_dim()}});
  a.k_norm_weight = in.tensor("k_norm_weight", that_or_f32, {{"d", a.head_dim()}});
  a.k_norm_bias = in.tensor("k_norm_bias", {a.k_norm_weight.dtype}, {{"d", a.head_dim()}});

  a.rope = read_rope(in, a.head_dim());
  a.hadamard = in.flag("hadamard", true);
  if (a.hadamard && !is_power_of_two(a.head_dim()))
    reject("the head size is {}, but must be a power of two unless 'hadamard' is false", a.head_dim());
  a.params = in.filled();
  return a;
}

void IndexProjectArgs::check_values() const {
  for (const Tensor* tensor : {&hidden, &q_latent, &wq, &wk, &w_gate, &k_norm_weight, &k_norm_bias})
    expect_finite(*tensor);
  if (hidden_scale) expect_finite(*hidden_scale);
  for (int64_t t = 0; t < tokens(); ++t) {
    const int64_t position = positions.integer(t);
    if (position < 0 || position > limits::kPosition)
      reject("positions[{}] is {}, but must be from 0 to {}", t, position, limits::kPosition);
  }
}

std::vector<Output> IndexProjectArgs::outputs() const {
  return {{"q", DType::bf16, {tokens(), heads(), head_dim()}},
          {"k", DType::bf16, {tokens(), head_dim()}},
          {"gate", DType::f32, {tokens(), heads()}}};
}

}  // namespace attncheck
