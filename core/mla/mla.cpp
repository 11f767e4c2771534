#include "core/mla/mla.h"

#include "core/error.h"
#include "core/limits.h"

namespace attncheck {
namespace {

Tensor read_queries(const Arguments& in, const std::string& name, const DTypes& dtypes, const char* width) {
  Tensor q = in.tensor(name, dtypes, {{"T"}, {"H"}, {width}});
  expect_size("the number of query tokens", q.shape[0], 0, limits::kTokens);
  expect_size("the number of query heads", q.shape[1], 1, limits::kHeads);
  expect_size("the head size of " + name, q.shape[2], 1, limits::kHeadDim);
  return q;
}

DTypes entry_types(DType q_dtype) {
  return is_fp8(q_dtype) ? DTypes{q_dtype} : DTypes{q_dtype, DType::e4m3fn, DType::e4m3fnuz, DType::e5m2};
}

// `implied` is C where another input shows it.
int64_t read_latent_dim(Arguments& in, const Tensor* implied, int64_t entry_width) {
  if (implied == nullptr) in.require("latent_dim");
  const int64_t latent_dim = in.integer("latent_dim", implied == nullptr ? 0 : implied->shape.back());
  if (implied != nullptr && latent_dim != implied->shape.back()) {
    reject("parameter 'latent_dim' is {}, but {} has shape {}", latent_dim, implied->name,
           to_string(implied->shape));
  }
  if (latent_dim < 1 || latent_dim > entry_width)
    reject("latent_dim is {}, but must be from 1 to C+R, which is {}", latent_dim, entry_width);
  return latent_dim;
}

double read_scale(Arguments& in) {
  in.require("scale");
  return in.real("scale", 0);
}

DType read_out_dtype(Arguments& in, DType q_dtype) {
  return dtype_named(in.choice("out_dtype", name_of(default_out_dtype(q_dtype)), names_of(kOutputTypes)));
}

// One number, returned as [B,1].
std::optional<Tensor> read_descale(const Arguments& in, const Tensors& inputs, const std::string& name,
                                   int64_t batch) {
  if (in.has(name) && !inputs.at(name).shape.empty() && inputs.at(name).shape != Shape{1})
    reject("{} has shape {}, but must be [1]", name, to_string(inputs.at(name).shape));
  return in.per_head(name, {DType::f32}, batch, {"Hk", 1}, true);
}

// All that the two dense operations share, once `a.q` has been read.
void read_cache(Arguments& in, const Tensors& inputs, Axis entry, const Tensor* latent, AttentionArgs& a) {
  a.cu_seqlens_q = in.tensor("cu_seqlens_q", kIndexTypes, {{"B+1"}});
  expect_size("the length of cu_seqlens_q", a.cu_seqlens_q.shape[0], 1, limits::kRequests + 1);
  const int64_t batch = a.cu_seqlens_q.shape[0] - 1;
  a.k = in.tensor("kv_cache", entry_types(a.q.dtype), {{"pages"}, {"P"}, entry}).unsqueezed(2);
  expect_size("C+R", a.k.shape[3], 1, limits::kHeadDim);
  a.v = a.k.slice(3, 0, read_latent_dim(in, latent, a.k.shape[3]));
  a.headless = true;
  if (!in.has("block_table") && !in.has("kv_indices"))
    reject("no pages: give block_table and seq_lens; or kv_indptr, kv_indices and kv_last_page_len");
  a.paging = Paging::read(in, Paging::form_of(in), batch, a.k.shape[0], a.k.shape[1]);
  a.k_descale = a.v_descale = read_descale(in, inputs, "kv_descale", batch);
  a.scale = read_scale(in);
  a.causal = in.flag("causal", true);
  a.out_dtype = read_out_dtype(in, a.q.dtype);
}

std::optional<ListedCache> read_extra_list(Arguments& in, const Params& params, const SparseMlaArgs& a) {
  if (!in.has(kExtraList.cache)) {
    for (const char* name : {kExtraList.indices, kExtraList.length, kExtraList.format}) {
      if (in.has(name) || params.contains(name)) reject("'{}' is given, but there is no 'extra_cache'", name);
    }
    return std::nullopt;
  }
  ListedCache extra{.names = kExtraList, .packing = a.packing};
  extra.packing.format = read_cache_format(in, params, kExtraList.format, a.packing.format);
  extra.read_list(in, {a.kv_cache.dtype}, a.tokens());
  return extra;
}

}  // namespace

MlaArgs MlaArgs::read_decode(const Tensors& inputs, const Params& params) {
  Arguments in(inputs, params, kMlaDecodeInputs,
               {"scale", "latent_dim", "causal", "out_dtype", "num_splits", "window_left"});
  MlaArgs mla;
  AttentionArgs& a = mla.attention;
  if (in.has("q_nope") || in.has("q_rope")) {
    if (in.has("q")) reject("give 'q', or 'q_nope' and 'q_rope', but not both");
    a.q = read_queries(in, "q_nope", kInputTypes, "C");
    mla.q_rope = in.tensor("q_rope", {a.q.dtype}, {{"T", a.tokens()}, {"H", a.heads()}, {"R"}});
    read_cache(in, inputs, {"C+R", a.head_dim() + mla.q_rope->shape[2]}, &a.q, a);
  } else {
    a.q = read_queries(in, "q", kInputTypes, "C+R");
    read_cache(in, inputs, {"C+R", a.head_dim()}, nullptr, a);
  }
  a.q_descale = read_descale(in, inputs, "q_descale", a.batch());
  if (in.has("v_descale")) a.v_descale = read_descale(in, inputs, "v_descale", a.batch());
  a.custom_mask = in.optional_tensor("custom_mask", kMaskTypes, {{"sum of Lq*Lk"}});
  a.num_splits = in.integer("num_splits", 0, 0);
  if (params.contains("window_left"))
    a.window_left = std::clamp<int64_t>(in.integer("window_left", -1), -1, 2 * limits::kPosition);
  a.params = in.filled();
  return mla;
}

MlaArgs MlaArgs::read_prefill(const Tensors& inputs, const Params& params) {
  Arguments in(inputs, params, kMlaPrefillInputs,
               {"scale", "latent_dim", "causal", "out_dtype", "chunk_tokens"});
  MlaArgs mla;
  AttentionArgs& a = mla.attention;
  a.q = read_queries(in, "q", kOutputTypes, "Dn+R");
  mla.kv_b_proj = in.tensor("kv_b_proj", {a.q.dtype}, {{"H*(Dn+Dv)"}, {"C"}});
  read_cache(in, inputs, {"C+R"}, &*mla.kv_b_proj, a);
  if (mla.nope_dim() < 1)
    reject("q has heads of {}, which leaves no Dn beside the R = {} of kv_cache", a.head_dim(),
           mla.rope_dim());
  if (mla.kv_b_proj->shape[0] % a.heads() != 0 || mla.head_dim_v() < 1) {
    reject("kv_b_proj has {}, but must have H*(Dn+Dv) with H = {}, Dn = {} and Dv at least 1",
           count_of(mla.kv_b_proj->shape[0], "row"), a.heads(), mla.nope_dim());
  }
  expect_size("Dv", mla.head_dim_v(), 1, limits::kHeadDim);
  mla.chunk_tokens = in.integer("chunk_tokens", 0, 0);
  a.params = in.filled();
  return mla;
}

void MlaArgs::check_values() const {
  attention.check_values();
  if (q_rope) expect_finite(q_rope->slice(0, 0, attention.cu_seqlens_q.integer(attention.batch())));
  if (kv_b_proj) expect_finite(*kv_b_proj);
}

std::vector<Output> MlaArgs::outputs() const {
  std::vector<Output> all = attention.outputs();
  all[0].shape[2] = head_dim_v();
  return all;
}

SparseMlaArgs SparseMlaArgs::read(const Tensors& inputs, const Params& params) {
  Arguments in(inputs, params, kSparseMlaInputs,
               {"scale", "latent_dim", "out_dtype", "cache_format", "extra_format"});
  SparseMlaArgs a;
  a.q = read_queries(in, "q", kInputTypes, "C+R");
  a.latent_dim = read_latent_dim(in, nullptr, a.q.shape[2]);
  a.packing = {a.latent_dim, a.rope_dim(), read_cache_format(in, params)};
  if (is_fp8(a.q.dtype) && a.packing.format != CacheFormat::v32) {
    reject("q is {}, but cache_format \"{}\" needs f32, f16 or bf16", name_of(a.q.dtype),
           name_of(a.packing.format));
  }
  DTypes types = entry_types(a.q.dtype);
  if (!is_fp8(a.q.dtype)) types.push_back(DType::u8);
  a.read_list(in, types, a.tokens());
  a.extra = read_extra_list(in, params, a);
  a.q_descale = read_descale(in, inputs, "q_descale", 1);
  a.kv_descale = read_descale(in, inputs, "kv_descale", 1);
  if (a.kv_descale && a.is_packed())
    reject("kv_cache is packed and holds its own scales, so it takes no kv_descale");
  a.sinks = in.optional_tensor("sinks", kOutputTypes, {{"H", a.heads()}});
  a.scale = read_scale(in);
  a.out_dtype = read_out_dtype(in, a.q.dtype);
  a.params = in.filled();
  return a;
}

void SparseMlaArgs::check_values() const {
  for (const ListedCache* list : lists()) list->check_list();
  for (const auto& descale : {q_descale, kv_descale}) {
    if (descale) expect_finite(*descale);
  }
  for (int64_t head = 0; sinks && head < heads(); ++head) {
    if (const double sink = sinks->real(head); !(sink < kInfinity)) reject_non_finite("sinks", {head}, sink);
  }
  expect_finite(q);
}

std::vector<Output> SparseMlaArgs::outputs() const {
  return {{"out", out_dtype, {tokens(), heads(), latent_dim}},
          {"lse", DType::f32, {tokens(), heads()}, true}};
}

}  // namespace attncheck
