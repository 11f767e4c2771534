#include "core/attention/attention.h"

#include <algorithm>
#include <cmath>

#include "core/attention/request.h"
#include "core/error.h"
#include "core/limits.h"
#include "core/parallel.h"

namespace attncheck {
namespace {

// A cache in its given form, viewed as [pages,P,Hk,width].
Tensor read_cache(const Arguments& in, const std::string& name, const DTypes& dtypes, KeyForm form,
                  bool heads_first, const Axes& axes) {
  const auto [pages, page_size, heads, width] = std::tie(axes[0], axes[1], axes[2], axes[3]);
  if (form == KeyForm::ragged) {
    if (in.has(name + "_cache"))
      reject("'{}_cache' does not go with ragged keys, which are 'k' and 'v'", name);
    return in.tensor(name, dtypes, {{"N", pages.size}, heads, width}).unsqueezed(1);
  }
  if (heads_first)
    return in.tensor(name + "_cache", dtypes, {pages, heads, page_size, width}).transposed(1, 2);
  return in.tensor(name + "_cache", dtypes, axes);
}

void read_keys(const Arguments& in, int64_t batch, AttentionArgs& a) {
  const KeyForm form = Paging::form_of(in);
  const DTypes key_types =
      is_fp8(a.q.dtype) ? DTypes{a.q.dtype} : DTypes{a.q.dtype, DType::e4m3fn, DType::e4m3fnuz, DType::e5m2};
  a.k = read_cache(in, "k", key_types, form, a.heads_first, {{"pages"}, {"P"}, {"Hk"}, {"D", a.head_dim()}});
  a.v = read_cache(in, "v", {a.k.dtype}, form, a.heads_first,
                   {{"pages", a.k.shape[0]}, {"P", a.k.shape[1]}, {"Hk", a.k.shape[2]}, {"Dv"}});
  if (a.kv_heads() == 0 || a.heads() % a.kv_heads() != 0) {
    reject("q has {}, which is no multiple of the {} of {}", count_of(a.heads(), "head"), a.kv_heads(),
           a.k.name);
  }
  expect_size("the head size of " + a.v.name, a.head_dim_v(), 1, limits::kHeadDim);
  a.paging = Paging::read(in, form, batch, a.k.shape[0], a.k.shape[1]);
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
  const int64_t heads = a.has_head_mask() && !a.has_head_bias() ? a.heads() : 1;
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

int64_t first_key(const Request& request) {
  return request.queries == 0 ? request.keys : request.range(0).begin;
}

// The quick way through most of a cache, on all threads. Gives the page size for each page that a request
// fills and that is finite throughout, and 0 for the others.
std::vector<int32_t> scan_full_pages(const AttentionArgs& a, const Tensor& cache,
                                     const std::vector<Request>& requests) {
  constexpr int64_t kTaskBytes = 4 << 20;
  const int64_t pages = a.paging.pages;
  std::vector<int32_t> slots(pages, 0);
  if (pages == 0) return slots;
  Tensor run = cache.select(0, 0);
  // Whatever the order of its axes, a page then lies within one run of its own size.
  if (run.span() != run.numel() || std::ranges::min(run.strides) < 0) return slots;
  run.shape = {run.numel()};
  run.strides = {1};
  const auto page_size = static_cast<int32_t>(a.paging.page_size);
  for (const Request& request : requests) {
    for (int64_t index = first_key(request) / page_size; index < request.keys / page_size; ++index)
      slots[a.paging.page(request.index, index)] = page_size;
  }
  const int64_t per_task = ceil_div(kTaskBytes, run.bytes());
  parallel_for(ceil_div(pages, per_task), [&](int64_t task) {
    for (int64_t page = task * per_task; page < std::min(pages, (task + 1) * per_task); ++page) {
      if (slots[page] > 0 && run.first_non_finite(cache.at(page)) >= 0) slots[page] = 0;
    }
  });
  return slots;
}

// Finds NaN or infinity in a key that some query sees. A clean page is scanned once, however often it is
// shared.
void check_cache(const AttentionArgs& a, const Tensor& cache, const std::vector<Request>& requests) {
  const int64_t page_size = a.paging.page_size;
  std::vector<int32_t> clean_slots = scan_full_pages(a, cache, requests);  // of each page, from its start
  const auto check_slot = [&](const Request& request, int64_t key, Slot slot) {
    bool is_clean = true;
    for (int64_t head = 0; head < a.kv_heads(); ++head) {
      const int64_t channel = cache.first_non_finite(cache.at(slot.page, slot.offset, head));
      if (channel < 0) continue;
      is_clean = false;
      if (!request.is_seen(key, head)) {
        if (a.heads_see_alike()) break;
        continue;
      }
      Shape index{slot.page, slot.offset, head, channel};
      if (a.paging.form == KeyForm::ragged) {
        index.erase(index.begin() + 1);
      } else if (a.headless) {
        index.erase(index.begin() + 2);
      } else if (a.heads_first) {
        std::swap(index[1], index[2]);
      }
      reject_non_finite(cache.name, index, cache.real(slot.page, slot.offset, head, channel));
    }
    return is_clean;
  };
  for (const Request& request : requests) {
    for (int64_t index = first_key(request) / page_size; index * page_size < request.keys; ++index) {
      const int64_t page = a.paging.page(request.index, index);
      int32_t& clean = clean_slots[page];
      const int64_t end = std::min(page_size, request.keys - index * page_size);
      for (int64_t offset = clean; offset < end; ++offset) {
        if (check_slot(request, index * page_size + offset, {page, offset}) && offset == clean) ++clean;
      }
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
  Names names{"scale",     "causal",     "window_left", "window_right", "layout",
              "out_dtype", "num_splits", "top_left",    "axes",         "mask_stride"};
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

  a.heads_first = in.choice("layout", "NHD", {"NHD", "HND"}) == "HND";
  read_keys(in, batch, a);
  a.q_descale = in.per_head("q_descale", {DType::f32}, batch, {"Hk", a.kv_heads()}, true);
  a.k_descale = in.per_head("k_descale", {DType::f32}, batch, {"Hk", a.kv_heads()}, true);
  a.v_descale = in.per_head("v_descale", {DType::f32}, batch, {"Hk", a.kv_heads()}, true);
  a.alibi_slopes = in.per_head("alibi_slopes", kOutputTypes, batch, {"H", a.heads()}, false);
  a.sinks = in.optional_tensor("sinks", kOutputTypes, {{"H", a.heads()}});
  read_mask_and_bias(in, inputs, a);
  a.positions = in.optional_tensor("positions", kIndexTypes, {{"T", a.tokens()}});

  a.scale = in.real("scale", 1 / std::sqrt(static_cast<double>(a.head_dim())));
  a.read_logit_params(in);
  a.causal = in.flag("causal", false);
  a.window_left = std::clamp<int64_t>(in.integer("window_left", -1), -1, 2 * limits::kPosition);
  a.window_right = std::clamp<int64_t>(in.integer("window_right", -1), -1, 2 * limits::kPosition);
  a.out_dtype =
      dtype_named(in.choice("out_dtype", name_of(default_out_dtype(a.q.dtype)), names_of(kOutputTypes)));
  a.num_splits = in.integer("num_splits", 0, 0);
  read_dense_params(in, params, a);
  a.params = in.filled();
  return a;
}

AttentionArgs AttentionArgs::read_causal(const Tensors& inputs, Params params, const Params& own,
                                         const Names& takes) {
  std::erase_if(params, [&](const auto& param) { return own.contains(param.first); });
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
  }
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
  check_cache(*this, k, requests);
  const bool inside_keys =
      v.data == k.data && v.strides == k.strides && v.shape[3] <= k.shape[3];  // as in MLA
  if (!inside_keys) check_cache(*this, v, requests);
}

std::vector<Output> AttentionArgs::outputs() const {
  return {{"out", out_dtype, {tokens(), heads(), head_dim_v()}},
          {"lse", DType::f32, {tokens(), heads()}, true}};
}

}  // namespace attncheck
