#include "core/indexer/index_logits.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/limits.h"

namespace attncheck {
namespace {

const Names kRaggedInputs{"k", "k_scale", "ks", "ke"};
const Names kPagedInputs{"cache", "block_table", "seq_lens", "cu_seqlens_q"};

bool is_paged(const Arguments& in) {
  const auto given = [&](const std::string& name) { return in.has(name); };
  const auto ragged = std::ranges::find_if(kRaggedInputs, given);
  const auto paged = std::ranges::find_if(kPagedInputs, given);
  if (ragged != kRaggedInputs.end() && paged != kPagedInputs.end())
    reject("'{}' and '{}' belong to different forms of keys", *ragged, *paged);
  if (ragged == kRaggedInputs.end() && paged == kPagedInputs.end())
    reject("no keys: give k, ks and ke; or cache, block_table, seq_lens and cu_seqlens_q");
  return paged != kPagedInputs.end();
}

[[noreturn]] void reject_nan_scale(std::string_view name, const Shape& row) {
  reject("{}{} holds the byte 255, which is NaN, and the operation reads it", name, to_string(row));
}

void read_queries(const Arguments& in, IndexLogitsArgs& a) {
  a.q = in.tensor("q", {DType::e4m3fn, DType::e4m3fnuz, DType::bf16, DType::f16, DType::u8},
                  {{"T"}, {"H"}, {"d"}});
  expect_size("the number of tokens", a.tokens(), 0, limits::kTokens);
  expect_size("the number of heads", a.heads(), 1, limits::kHeads);
  expect_size("the head size", a.head_dim(), 1, limits::kHeadDim);
  const Axes rows{{"T", a.tokens()}, {"H", a.heads()}};
  if (a.is_mxfp4()) {
    if (a.head_dim() % kMxfp4Block != 0) {
      reject("q is u8, which means MXFP4, so the {} of a head must be a multiple of {}",
             count_of(a.q.shape[2], "byte"), kMxfp4Block / 2);
    }
    a.q_scale = in.tensor("q_scale", {DType::u8}, {rows[0], rows[1], {"d/32", a.head_dim() / kMxfp4Block}});
  } else if (in.has("q_scale")) {
    reject("'q_scale' is for a q in MXFP4, which is u8, but q is {}", name_of(a.q.dtype));
  }
  a.has_weights = in.has("weights");
  if (a.has_weights) {
    a.weights = in.tensor("weights", {DType::f32, DType::bf16}, rows);
  } else {
    a.weights = Tensor::full(DType::f32, {1, 1}, 1);
    a.weights.shape = {a.tokens(), a.heads()};
    a.weights.strides = {0, 0};
  }
}

KeyPages read_cache(const Arguments& in, const IndexLogitsArgs& a, IndexForm form) {
  if (a.is_mxfp4() || is_fp8(a.q.dtype))
    return KeyPages::of(IndexCache::read(in, a.head_dim(), form), a.q.dtype);
  if (form == IndexForm::shuffled)
    reject("parameter 'layout' is \"shuffled\", which is for FP8 keys, but q is {}", name_of(a.q.dtype));
  const Tensor cache = in.tensor("cache", {a.q.dtype}, {{"pages"}, {"P"}, {"d", a.head_dim()}});
  expect_size("the page size", cache.shape[1], 1, limits::kTokens);
  return {cache, std::nullopt};
}

KeyPages read_ragged_keys(const Arguments& in, const IndexLogitsArgs& a) {
  const Tensor k = in.tensor("k", {a.q.dtype}, {{"N"}, {a.is_mxfp4() ? "d/2" : "d", a.q.shape[2]}});
  expect_size("the number of keys", k.shape[0], 0, limits::kTokens);
  const Axis keys{"N", k.shape[0]};
  if (!a.is_mxfp4()) return KeyPages::ragged(k, in.optional_tensor("k_scale", {DType::f32}, {keys}));
  return KeyPages::ragged(k, in.tensor("k_scale", {DType::u8}, {keys, {"d/32", a.head_dim() / kMxfp4Block}}));
}

void check_ragged_keys(const IndexLogitsArgs& a) {
  std::vector<int64_t> opened(a.columns() + 1);  // windows that begin at each key, less those that end
  for (int64_t t = 0; t < a.tokens(); ++t) {
    const int64_t begin = a.ks.integer(t);
    const int64_t end = a.ke.integer(t);
    if (begin < 0) reject("ks[{}] is {}, which is negative", t, begin);
    if (end < begin) reject("ke[{0}] is {1}, which is below ks[{0}], {2}", t, end, begin);
    if (end > a.columns()) reject("ke[{}] is {}, but k has {}", t, end, count_of(a.columns(), "row"));
    ++opened[begin];
    --opened[end];
  }
  const Tensor& k = a.keys.codes;
  for (int64_t j = 0, readers = 0; j < a.columns(); ++j) {
    readers += opened[j];
    if (readers == 0 || a.keys.is_finite({j, 0})) continue;
    if (a.is_mxfp4()) reject_nan_scale("k_scale", {j});
    const int64_t i = k.first_non_finite(k.at(j));
    if (i < 0) reject_non_finite("k_scale", {j}, a.keys.scale({j, 0}));
    reject_non_finite("k", {j, i}, k.real(j, 0, i));
  }
}

}  // namespace

PagedRequests PagedRequests::read(const Arguments& in, int64_t pages, int64_t page_size) {
  const Tensor offsets = in.tensor("cu_seqlens_q", kIndexTypes, {{"B+1"}});
  expect_size("the number of requests", offsets.shape[0] - 1, 0, limits::kRequests);
  PagedRequests requests{offsets,
                         Paging::read(in, KeyForm::block_table, offsets.shape[0] - 1, pages, page_size)};
  expect_size("the width of block_table", requests.paging.table.shape[1], 0, limits::kTokens / page_size);
  return requests;
}

void PagedRequests::check_values(int64_t tokens, std::string_view holder) const {
  expect_offsets(cu_seqlens_q, tokens, holder);
  if (ratio == 1) {
    paging.check_values("cache");
    return;
  }
  std::vector<int64_t> lengths;
  for (int64_t b = 0; b < paging.batch; ++b) {
    expect_size(fmt::format("seq_lens[{}]", b), paging.keys(b), 0, limits::kTokens);
    lengths.push_back(keys(b));
  }
  Paging of_keys = paging;
  of_keys.lengths = Tensor::of(DType::i64, lengths);
  of_keys.lengths.name = "(seq_lens // ratio)";
  of_keys.check_values("cache");
}

std::vector<KeyWindow> PagedRequests::windows(int64_t tokens) const {
  std::vector<KeyWindow> all(tokens);
  for (int64_t b = 0; b < paging.batch; ++b) {
    for (int64_t i = 0; i < queries(b); ++i) {
      const int64_t position = i + paging.keys(b) - queries(b);
      all[cu_seqlens_q.integer(b) + i] = {b, 0, std::max<int64_t>(position + 1, 0) / ratio};
    }
  }
  return all;
}

void PagedRequests::check_keys(const KeyPages& pages, const std::vector<int64_t>& replaced) const {
  for (int64_t b = 0; b < paging.batch; ++b) {
    for (int64_t j = 0; queries(b) > 0 && j < keys(b); ++j) {
      const Slot slot = paging.locate(b, j);
      if (pages.is_finite(slot) ||
          std::ranges::binary_search(replaced, slot.page * paging.page_size + slot.offset))
        continue;
      reject(
          "key {} of request {} (cache page {}, offset {}) has a {} that is not finite, and the operation "
          "reads it",
          j, b, slot.page, slot.offset, pages.has_finite_scales(slot) ? "number" : "scale");
    }
  }
}

IndexLogitsArgs IndexLogitsArgs::read(const Tensors& inputs, const Params& params) {
  Names names{"q", "q_scale", "weights"};
  for (const Names* form : {&kRaggedInputs, &kPagedInputs})
    names.insert(names.end(), form->begin(), form->end());
  Arguments in(inputs, params, names, {"ratio", "layout", "out_dtype"});
  IndexLogitsArgs a;
  read_queries(in, a);
  if (params.contains("out_dtype")) a.out_dtype = dtype_named(in.choice("out_dtype", "f32", {"f32", "bf16"}));
  const int64_t ratio = params.contains("ratio") ? in.integer("ratio", 1) : 1;
  expect_size("parameter 'ratio'", ratio, 1, limits::kTokens);
  const IndexForm form = read_index_form(in, params, a.is_mxfp4());
  a.params = in.filled();
  if (is_paged(in)) {
    a.keys = read_cache(in, a, form);
    a.paged = PagedRequests::read(in, a.keys.codes.shape[0], a.keys.page_size());
    a.paged->ratio = ratio;
    return a;
  }
  if (ratio > 1 || form == IndexForm::shuffled)
    reject("parameter '{}' is for a cache, but the keys are ragged", ratio > 1 ? "ratio" : "layout");
  a.keys = read_ragged_keys(in, a);
  a.ks = in.tensor("ks", kIndexTypes, {{"T", a.tokens()}});
  a.ke = in.tensor("ke", kIndexTypes, {{"T", a.tokens()}});
  return a;
}

void IndexLogitsArgs::check_values() const {
  if (paged) {
    paged->check_values(tokens(), "q");
    paged->check_keys(keys);
  } else {
    check_ragged_keys(*this);
  }
  const std::vector<KeyWindow> all = windows();
  const KeyPages heads_of_q = queries();
  for (int64_t t = 0; t < tokens(); ++t) {
    for (int64_t h = 0; all[t].begin < all[t].end && h < heads(); ++h) {
      if (!std::isfinite(weights.real(t, h))) reject_non_finite("weights", {t, h}, weights.real(t, h));
      if (!heads_of_q.has_finite_scales({t, h})) reject_nan_scale("q_scale", {t, h});
      const int64_t i = q.first_non_finite(q.at(t, h));
      if (i >= 0) reject_non_finite("q", {t, h, i}, q.real(t, h, i));
    }
  }
}

std::vector<KeyWindow> IndexLogitsArgs::windows() const {
  if (paged) return paged->windows(tokens());
  std::vector<KeyWindow> all(tokens());
  for (int64_t t = 0; t < tokens(); ++t) all[t] = {0, ks.integer(t), ke.integer(t)};
  return all;
}

}  // namespace attncheck
