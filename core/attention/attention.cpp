#include "core/attention/attention.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "core/attention/request.h"
#include "core/attention/seen_keys.h"
#include "core/error.h"
#include "core/limits.h"

namespace attncheck {
namespace {

// Ragged keys or values, viewed as pages of one key.
Tensor read_ragged(const Arguments& in, const std::string& name, const DTypes& dtypes, const Axes& axes) {
  for (const std::string& paged : {name + "_cache", name + "_scale_cache"}) {
    if (in.has(paged)) reject("'{}' does not go with ragged keys, which are 'k' and 'v'", paged);
  }
  return in.tensor(name, dtypes, axes).unsqueezed(1);
}

void read_keys(const Arguments& in, const KvForm& stored, int64_t batch, AttentionArgs& a) {
  const KeyForm form = Paging::form_of(in);
  const DTypes key_types =
      is_fp8(a.q.dtype) ? DTypes{a.q.dtype} : DTypes{a.q.dtype, DType::e4m3fn, DType::e4m3fnuz, DType::e5m2};
  a.heads_first = stored.layout == KvLayout::hnd;
  if (form == KeyForm::ragged) {
    if (!stored.is_simple())
      reject("this {} is for paged caches, but the keys are ragged",
             stored.has_scales() ? "kv_format" : "layout");
    a.k = read_ragged(in, "k", key_types, {{"N"}, {"Hk"}, {"D", a.head_dim()}});
    a.v = read_ragged(in, "v", {a.k.dtype}, {{"N", a.k.shape[0]}, {"Hk", a.k.shape[2]}, {"Dv"}});
  } else {
    const KvCaches caches = KvCaches::read(in, stored, key_types, -1, a.head_dim(), -1);
    a.k = caches.k.view();
    a.v = caches.v.view();
    if (!stored.is_simple()) a.caches = caches;
  }
  if (a.kv_heads() == 0 || a.heads() % a.kv_heads() != 0) {
    reject("q has {}, which is no multiple of the {} of {}", count_of(a.heads(), "head"), a.kv_heads(),
           a.k.name);
  }
  expect_size("the head size of " + a.v.name, a.head_dim_v(), 1, limits::kHeadDim);
  a.paging = Paging::read(in, form, batch, a.k.shape[0], a.k.shape[1]);
}

void read_chosen(Arguments& in, const Params& params, AttentionArgs& a) {
  a.chosen = in.optional_tensor("chosen", kIndexTypes, {{"T", a.tokens()}, {"1 or Hk"}, {"k"}});
  if (a.chosen || params.contains("chosen_block"))
    a.chosen_block = std::min(in.integer("chosen_block", 1, 1), limits::kTokens);
  if (!a.chosen) {
    if (a.chosen_block > 1) reject("chosen_block needs the input 'chosen'");
    return;
  }
  if (a.chosen->shape[1] != 1 && a.chosen->shape[1] != a.kv_heads()) {
    reject("chosen has {} for a query, but must have 1, or one for each of the {}",
           count_of(a.chosen->shape[1], "list"), count_of(a.kv_heads(), "KV head"));
  }
  expect_size("the length of a list of chosen", a.chosen->shape[2], 0, limits::kTokens);
}

void read_chunks_and_spans(Arguments& in, const Params& params, AttentionArgs& a) {
  if (params.contains("chunk")) a.chunk = std::min(in.integer("chunk", 0, 0), limits::kTokens);
  if (params.contains("chunks_back")) a.chunks_back = in.integer("chunks_back", 0, 0);
  if (a.chunks_back > 0 && a.chunk == 0) reject("chunks_back needs a chunk");
  if (a.chunk > 0) a.chunks_back = std::min(a.chunks_back, ceil_div(limits::kTokens, a.chunk));
  a.spans = in.optional_tensor("spans", kIndexTypes, {{"B", a.batch()}, {"m"}, {"ends", 2}});
  if ((a.chunk > 0 || a.spans) && (a.custom_mask || a.positions))
    reject("{} does not go with {}", a.spans ? "spans" : "chunk",
           a.custom_mask ? "custom_mask" : "positions");
}

void read_output(Arguments& in, const Tensors& inputs, AttentionArgs& a) {
  a.out_dtype =
      dtype_named(in.choice("out_dtype", name_of(default_out_dtype(a.q.dtype)), names_of(kInputTypes)));
  if (!in.has("out_scale")) return;
  if (!is_fp8(a.out_dtype))
    reject("out_dtype is {}, but only an FP8 output takes an out_scale", name_of(a.out_dtype));
  const bool scalar = inputs.at("out_scale").rank() == 0;
  a.out_scale = scalar ? in.tensor("out_scale", {DType::f32}, {}).unsqueezed(0)
                       : in.tensor("out_scale", {DType::f32}, {{"size", 1}});
}

void read_mask_and_bias(const Arguments& in, const Tensors& inputs, AttentionArgs& a) {
  const Axis pairs{"sum of Lq*Lk"};
  const bool by_head = in.has("custom_mask") && inputs.at("custom_mask").rank() > 1;
  a.custom_mask =
      in.optional_tensor("custom_mask", kMaskTypes, by_head ? Axes{{"H", a.heads()}, pairs} : Axes{pairs});
  a.bias = in.optional_tensor("bias", kOutputTypes, {{"1 or H"}, pairs});
  if (a.bias && a.bias->shape[0] != 1 && a.bias->shape[0] != a.heads()) {
    reject("bias has {}, but must have 1, or one for each of q's {}", count_of(a.bias->shape[0], "row"),
           count_of(a.heads(), "head"));
  }
}

// These are filled in only if they are given, so that a kernel which never asked for them meets none.
void read_dense_params(Arguments& in, const Params& params, AttentionArgs& a) {
  a.top_left = params.contains("top_left") && in.flag("top_left", false);
  if (a.top_left && a.positions) reject("top_left does not go with positions");
  if (params.contains("mask_stride")) a.mask_stride = in.integer("mask_stride", 0, 0);
  expect_size("parameter 'mask_stride'", a.mask_stride, 0, limits::kTokens);
  if (a.mask_stride > 0 && !a.custom_mask && !a.bias) reject("mask_stride needs a custom_mask or a bias");
  if (!params.contains("axes")) return;
  const std::string text = to_string(params.at("axes"));
  a.axes = DenseAxes(in.choice("axes", text, {text}), a.tokens() / std::max<int64_t>(a.batch(), 1));
}

void check_dense(const AttentionArgs& a, const std::vector<Request>& requests) {
  for (const Request& request : requests) {
    if (request.queries * a.batch() == a.tokens() && request.keys == requests[0].keys) continue;
    reject("axes needs requests of equal lengths and no padding, but request {} has {} of {} queries, and {}",
           request.index, request.queries, a.tokens(), count_of(request.keys, "key"));
  }
}

// NaN and +inf may stand only where the masks hide the key from every head that the entry serves.
void check_bias(const AttentionArgs& a, const Request& request) {
  if (request.queries * request.keys == 0) return;
  const int64_t heads = a.heads_see_alike() || a.has_head_bias() ? 1 : a.heads();
  const Tensor one_query = a.bias->slice(1, 0, request.keys);
  std::vector<double> entries(request.keys);
  for (int64_t n = 0; n < a.bias->shape[0] * request.queries; ++n) {
    const int64_t row = n / request.queries;
    const int64_t i = n % request.queries;
    one_query.read_row(a.bias->at(row, request.pair(i, 0)), entries.data());
    for (int64_t j = 0; j < request.keys; ++j) {
      for (int64_t head = row; !(entries[j] < kInfinity) && head < row + heads; ++head) {
        if (!request.passes_masks(i, j, head)) continue;
        reject("bias[{},{}] is {}, and query {} of request {} adds it to key {}", row, request.pair(i, j),
               std::isnan(entries[j]) ? "NaN" : "+inf", i, request.index, j);
      }
    }
  }
}

void check_positions(const AttentionArgs& a, const Tensor& positions, const Request& request) {
  if (request.queries > request.keys) {
    reject("positions needs Lq <= Lk, but request {} has {} queries and {} keys", request.index,
           request.queries, request.keys);
  }
  for (int64_t t = request.first_token; t < a.cu_seqlens_q.integer(request.index + 1); ++t) {
    const int64_t position = positions.integer(t);
    if (position < 0 || position > limits::kPosition) {
      reject("positions[{}] is {}, but must be from 0 to {}", t, position, limits::kPosition);
    }
  }
}

void check_spans(const Tensor& spans) {
  for (int64_t b = 0; b < spans.shape[0]; ++b) {
    for (int64_t n = 0; n < spans.shape[1]; ++n) {
      const int64_t first = spans.integer(b, n, 0);
      if (first >= 0 || spans.integer(b, n, 1) <= first) continue;
      reject(
          "spans[{},{}] is from {} to {}, but a span starts at 0 or later, unless its last is not above its "
          "first",
          b, n, first, spans.integer(b, n, 1));
    }
  }
}

// Rows of a [B,heads] tensor belong to requests, and one without queries never uses its row.
void check_per_request(const Tensor& tensor, const std::vector<Request>& requests) {
  for (const Request& request : requests) {
    const int64_t head = request.queries == 0 ? -1 : tensor.first_non_finite(tensor.at(request.index));
    if (head < 0) continue;
    reject_non_finite(tensor.name, tensor.strides[0] == 0 ? Shape{head} : Shape{request.index, head},
                      tensor.real(request.index, head));
  }
}

}  // namespace

AttentionArgs AttentionArgs::read(const Tensors& inputs, const Params& params) {
  Names names{"scale",     "causal",     "window_left",  "window_right", "layout",
              "out_dtype", "num_splits", "top_left",     "axes",         "mask_stride",
              "kv_format", "swizzle_v",  "chosen_block", "chunk",        "chunks_back"};
  names.insert(names.end(), LogitParams::kNames.begin(), LogitParams::kNames.end());
  Arguments in(inputs, params, kAttentionInputs, names);
  AttentionArgs a;
  a.q = in.tensor("q", kInputTypes, {{"T"}, {"H"}, {"D"}});
  expect_size("the number of query tokens", a.tokens(), 0, limits::kTokens);
  expect_size("the number of query heads", a.heads(), 1, limits::kHeads);
  expect_size("the head size of q", a.head_dim(), 1, limits::kHeadDim);
  a.cu_seqlens_q = in.tensor("cu_seqlens_q", kIndexTypes, {{"B+1"}});
  expect_size("the length of cu_seqlens_q", a.cu_seqlens_q.shape[0], 1, limits::kRequests + 1);
  const int64_t batch = a.cu_seqlens_q.shape[0] - 1;

  read_keys(in, KvForm::read(in, params), batch, a);
  a.q_descale = in.per_head("q_descale", {DType::f32}, batch, {"Hk", a.kv_heads()}, true);
  a.k_descale = in.per_head("k_descale", {DType::f32}, batch, {"Hk", a.kv_heads()}, true);
  a.v_descale = in.per_head("v_descale", {DType::f32}, batch, {"Hk", a.kv_heads()}, true);
  a.alibi_slopes = in.per_head("alibi_slopes", kOutputTypes, batch, {"H", a.heads()}, false);
  a.sinks = in.optional_tensor("sinks", kOutputTypes, {{"H", a.heads()}});
  read_mask_and_bias(in, inputs, a);
  a.positions = in.optional_tensor("positions", kIndexTypes, {{"T", a.tokens()}});
  read_chosen(in, params, a);
  read_chunks_and_spans(in, params, a);

  a.scale = in.real("scale", 1 / std::sqrt(static_cast<double>(a.head_dim())));
  a.read_logit_params(in);
  a.causal = in.flag("causal", false);
  a.window_left = std::clamp<int64_t>(in.integer("window_left", -1), -1, 2 * limits::kPosition);
  a.window_right = std::clamp<int64_t>(in.integer("window_right", -1), -1, 2 * limits::kPosition);
  read_output(in, inputs, a);
  a.num_splits = in.integer("num_splits", 0, 0);
  read_dense_params(in, params, a);
  a.params = in.filled();
  return a;
}

AttentionArgs AttentionArgs::read_causal(const Tensors& inputs, Params params, const Params& own,
                                         const Names& takes) {
  std::erase_if(params, [&](const auto& param) { return own.contains(param.first); });
  // These operations take neither attention's striped layouts nor its FP8 outputs.
  Arguments narrower(inputs, params, kAttentionInputs, takes);
  narrower.choice("layout", "NHD", {"NHD", "HND"});
  narrower.choice("out_dtype", "f32", names_of(kOutputTypes));
  params["causal"] = true;
  AttentionArgs a = read(inputs, params);
  std::erase_if(a.params, [&](const auto& param) { return !contains(takes, param.first); });
  a.params.insert(own.begin(), own.end());
  return a;
}

void AttentionArgs::check_values() const {
  expect_offsets(cu_seqlens_q, tokens(), "q");
  paging.check_values(k.name);
  const std::vector<Request> requests = requests_of(*this);
  int64_t pairs = 0;
  for (const Request& request : requests) {
    pairs += request.mask_entries();
    if (request.queries > 0 && request.mask_stride() < request.keys) {
      reject("parameter 'mask_stride' is {}, but request {} has {}", mask_stride, request.index,
             count_of(request.keys, "key"));
    }
    if (positions) check_positions(*this, *positions, request);
    if (chosen) request.chosen->check(request.index, request.first_token, request.keys, chosen_block);
  }
  if (spans) check_spans(*spans);
  if (out_scale && (!std::isfinite(out_scale->real(0)) || out_scale->real(0) < FLT_MIN))
    reject("out_scale is {}, but must be finite and at least 2^-126", out_scale->real(0));
  for (const auto& tensor : {custom_mask, bias}) {
    if (!tensor || tensor->shape.back() == pairs) continue;
    reject("{} has {} entries{}, but the requests' Lq*{} add up to {}", tensor->name, tensor->shape.back(),
           tensor->rank() > 1 ? " in a row" : "", mask_stride > 0 ? "mask_stride" : "Lk", pairs);
  }
  if (axes.is_dense()) check_dense(*this, requests);
  for (const Request& request : requests) {
    if (bias) check_bias(*this, request);
  }
  for (const auto& tensor : {q_descale, k_descale, v_descale, alibi_slopes}) {
    if (tensor) check_per_request(*tensor, requests);
  }
  for (int64_t head = 0; sinks && head < heads(); ++head) {
    if (!(sinks->real(head) < kInfinity))
      reject_non_finite("sinks", {head}, sinks->real(head));  // -inf is no sink
  }
  expect_finite(q.slice(0, 0, cu_seqlens_q.integer(batch())));
  expect_finite_keys(*this, requests);
}

std::vector<Output> AttentionArgs::outputs() const {
  return {{"out", out_dtype, {tokens(), heads(), head_dim_v()}},
          {"lse", DType::f32, {tokens(), heads()}, true}};
}

}  // namespace attncheck
