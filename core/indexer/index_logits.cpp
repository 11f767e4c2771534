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
  paging.check_values("cache");
}

std::vector<KeyWindow> PagedRequests::windows(int64_t tokens) const {
  std::vector<KeyWindow> all(tokens);
  for (int64_t b = 0; b < paging.batch; ++b) {
    for (int64_t i = 0; i < queries(b); ++i) {
      const int64_t position = i + paging.keys(b) - queries(b);
      all[cu_seqlens_q.integer(b) + i] = {b, 0, std::max<int64_t>(position + 1, 0)};
    }
  }
  return all;
}

void PagedRequests::check_keys(const KeyPages& keys, const std::vector<int64_t>& replaced) const {
  for (int64_t b = 0; b < paging.batch; ++b) {
    for (int64_t j = 0; queries(b) > 0 && j < paging.keys(b); ++j) {
      const Slot slot = paging.locate(b, j);
      if (keys.is_finite(slot) ||
          std::ranges::binary_search(replaced, slot.page * paging.page_size + slot.offset))
        continue;
      reject(
          "key {} of request {} (cache page {}, offset {}) has a {} that is not finite, and the operation "
          "reads it",
          j, b, slot.page, slot.offset, std::isfinite(keys.scale(slot)) ? "number" : "scale");
    }
  }
}

IndexLogitsArgs IndexLogitsArgs::read(const Tensors& inputs, const Params& params) {
  Names names{"q", "weights"};
  for (const Names* form : {&kRaggedInputs, &kPagedInputs})
    names.insert(names.end(), form->begin(), form->end());
  const Arguments in(inputs, params, names, {});
  IndexLogitsArgs a;
  a.q = in.tensor("q", {DType::e4m3fn, DType::e4m3fnuz, DType::bf16, DType::f16}, {{"T"}, {"H"}, {"d"}});
  expect_size("the number of tokens", a.tokens(), 0, limits::kTokens);
  expect_size("the number of heads", a.heads(), 1, limits::kHeads);
  expect_size("the head size", a.head_dim(), 1, limits::kHeadDim);
  a.weights = in.tensor("weights", {DType::f32}, {{"T", a.tokens()}, {"H", a.heads()}});
  if (is_paged(in)) {
    if (!is_fp8(a.q.dtype))
      reject("q is {}, but must be e4m3fn or e4m3fnuz to go with a cache", name_of(a.q.dtype));
    const IndexCache cache = IndexCache::read(in, a.head_dim());
    a.keys = KeyPages::of(cache, a.q.dtype);
    a.paged = PagedRequests::read(in, cache.bytes.shape[0], cache.page_size);
    return a;
  }
  const Tensor k = in.tensor("k", {a.q.dtype}, {{"N"}, {"d", a.head_dim()}});
  expect_size("the number of keys", k.shape[0], 0, limits::kTokens);
  a.keys = KeyPages::ragged(k, in.optional_tensor("k_scale", {DType::f32}, {{"N", k.shape[0]}}));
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
  for (int64_t t = 0; t < tokens(); ++t) {
    for (int64_t h = 0; all[t].begin < all[t].end && h < heads(); ++h) {
      if (!std::isfinite(weights.real(t, h))) reject_non_finite("weights", {t, h}, weights.real(t, h));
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
