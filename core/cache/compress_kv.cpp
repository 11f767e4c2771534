#include "core/cache/compress_kv.h"

#include <unordered_map>

#include "core/indexer/hadamard.h"
#include "core/indices.h"

namespace attncheck {
namespace {

using Token = CompressKvArgs::Token;

void read_compression_steps(CompressKvArgs& a, Arguments& in) {
  a.ratio = required_size(in, "ratio", 1, limits::kTokens);
  a.overlap = in.flag("overlap", false);
  a.eps = in.real("eps", CompressKvArgs::kDefaultEps);
  if (a.eps < FLT_MIN) reject("parameter 'eps' is {}, but must be at least 2^-126", a.eps);
  a.hadamard = in.flag("hadamard", false);
  a.out_dtype = dtype_named(in.choice("out_dtype", "bf16", names_of(kOutputTypes)));

  a.x = in.tensor("x", kOutputTypes, {{"T"}, {"w*d"}});
  expect_size("the number of tokens", a.tokens(), 0, limits::kTokens);
  if (a.overlap && a.width() % 2 != 0)
    reject("the width of x is {}, but with 'overlap' it must be even: 2*d", a.width());
  expect_size("d, the width of an entry,", a.head_dim(), 1, limits::kHeadDim);
  if (a.hadamard && !is_power_of_two(a.head_dim()))
    reject("d is {}, but with 'hadamard' it must be a power of two", a.head_dim());
  a.scores = in.optional_tensor("scores", {a.x.dtype}, {{"T", a.tokens()}, {"w*d", a.width()}});
  a.score_bias = in.optional_tensor("score_bias", kOutputTypes, {{"M", a.ratio}, {"w*d", a.width()}});
  a.norm_weight = in.optional_tensor("norm_weight", kOutputTypes, {{"d", a.head_dim()}});
  a.cos_sin = in.optional_tensor("cos_sin", kOutputTypes, {{"n"}, {"r"}});
  if (a.cos_sin && (a.rope_dim() % 2 != 0 || a.rope_dim() < 2 || a.rope_dim() > a.head_dim()))
    reject("the width of cos_sin is {}, but must be even, and from 2 to d = {}", a.rope_dim(), a.head_dim());
}

void expect_finite_row(const Tensor& rows, int64_t row) {
  const int64_t i = rows.first_non_finite(rows.at(row));
  if (i >= 0) reject_non_finite(rows.name, {row, i}, rows.real(row, i));
}

void check_state_lengths(const CompressKvArgs& a, int64_t b) {
  const int64_t keys = checked_entry(a.paging.lengths, "a length", 0, limits::kTokens, b);
  if (keys < a.queries(b)) {
    reject("seq_lens[{}] is {}, but must count the request's {}", b, keys,
           count_of(a.queries(b), "new token"));
  }
  if (ceil_div(keys, a.paging.page_size) > a.paging.table.shape[1]) {
    reject("seq_lens[{}] is {}, but block_table holds {} of {}", b, keys,
           count_of(a.paging.table.shape[1], "page"), a.paging.page_size);
  }
}

// Older tokens may share a row, as the requests of a common prefix do. A new token may not.
void check_live_rows(const CompressKvArgs& a) {
  struct Owner {
    int64_t request;
    int64_t position;
    bool is_new;
  };
  std::unordered_map<int64_t, Owner> owners;
  for (int64_t b = 0; b < a.paging.batch; ++b) {
    check_state_lengths(a, b);
    const int64_t cached = a.paging.keys(b) - a.queries(b);
    for (int64_t j = first_live_token(cached, a.ratio, a.overlap); j < a.paging.keys(b); ++j) {
      const auto [page, offset] = a.paging.locate(b, j);
      if (page < 0 || page >= a.paging.pages) {
        reject("block_table[{}][{}] is {}, but state_cache has {}", b, j / a.paging.page_size, page,
               count_of(a.paging.pages, "page"));
      }
      const auto [found, is_first] =
          owners.emplace(page * a.paging.page_size + offset, Owner{b, j, j >= cached});
      if (const Owner& owner = found->second; !is_first && (owner.is_new || j >= cached)) {
        reject(
            "token {} of request {} and token {} of request {} both have row {} of page {} of state_cache, "
            "but "
            "a new token may not share its row with a live one",
            owner.position, owner.request, j, b, offset, page);
      }
      const int64_t i = j < cached && is_first ? a.state_cache.first_non_finite(a.state_row(b, j)) : -1;
      if (i >= 0) reject_non_finite("state_cache", {page, offset, i}, a.state_cache.real(page, offset, i));
    }
  }
}

// Only a bias near fp32's largest number can make a finite score overflow.
void check_biased_scores(const CompressKvArgs& a, const std::vector<Token>& tokens) {
  constexpr double kHarmless = 0x1p102;
  std::vector<double> bias(a.width());
  bool is_large = false;
  for (int64_t row = 0; row < a.ratio; ++row) {
    a.score_bias->read_row(a.score_bias->at(row), bias.data());
    is_large = is_large || std::ranges::any_of(bias, [](double x) { return std::abs(x) > kHarmless; });
  }
  if (!is_large) return;
  for (const Token& token : tokens) {
    const int64_t row = token.position % a.ratio;
    for (int64_t i = 0; i < a.width(); ++i) {
      if (std::isinf(static_cast<float>(a.scores->real(token.row, i)) +
                     static_cast<float>(a.score_bias->real(row, i))))
        reject("scores[{},{}] plus score_bias[{},{}] does not fit in fp32", token.row, i, row, i);
    }
  }
}

}  // namespace

CompressKvArgs CompressKvArgs::read(const Tensors& inputs, const Params& params) {
  Arguments in(
      inputs, params,
      {"x", "scores", "score_bias", "norm_weight", "cos_sin", "state_cache", "cu_seqlens_q", "block_table",
       "seq_lens", "cache", "slot_mapping"},
      {"ratio", "overlap", "eps", "hadamard", "out_dtype", "cache_format", "pow2_scale", "reserved_slot"});
  CompressKvArgs a;
  read_compression_steps(a, in);
  a.state_cache = in.tensor("state_cache", {DType::f32}, {{"pages"}, {"P"}, {"2*w*d", 2 * a.width()}});
  a.cu_seqlens_q = in.tensor("cu_seqlens_q", kIndexTypes, {{"B+1"}});
  const int64_t batch = a.cu_seqlens_q.shape[0] - 1;
  expect_size("the number of requests", batch, 0, limits::kRequests);
  a.paging = Paging::read(in, KeyForm::block_table, batch, a.state_cache.shape[0], a.state_cache.shape[1]);
  a.cache = EntryCache::read(in, params, a.head_dim());
  if (a.cache) {
    a.mapping = SlotMapping::read(in, params, a.tokens());
  } else if (in.has("slot_mapping") || params.contains("reserved_slot")) {
    reject("'{}' is given, but there is no input 'cache'",
           in.has("slot_mapping") ? "slot_mapping" : "reserved_slot");
  }
  a.params = in.filled();
  return a;
}

void CompressKvArgs::check_values() const {
  expect_offsets(cu_seqlens_q, tokens(), "x");
  check_live_rows(*this);
  if (score_bias) expect_finite(*score_bias);
  if (norm_weight) expect_finite(*norm_weight);
  const std::vector<Token> all = new_tokens();
  for (const Token& token : all) {
    expect_finite_row(x, token.row);
    if (scores) expect_finite_row(*scores, token.row);
    if (!cos_sin || !closes(token)) continue;
    if (group_start(token) >= cos_sin->shape[0]) {
      reject("request {} closes the group that starts at position {}, but cos_sin has {}", token.request,
             group_start(token), count_of(cos_sin->shape[0], "row"));
    }
    expect_finite_row(*cos_sin, group_start(token));
  }
  if (scores && score_bias) check_biased_scores(*this, all);
  if (cache) closing_slots().check(cache->tensor, cache->page_size);
}

std::vector<Output> CompressKvArgs::outputs() const {
  std::vector<Output> all{{"out", out_dtype, {tokens(), head_dim()}, /*optional=*/cache.has_value()},
                          {"state_cache", DType::f32, state_cache.shape}};
  if (cache) all.push_back({"cache", cache->tensor.dtype, cache->tensor.shape});
  return all;
}

std::vector<Token> CompressKvArgs::new_tokens() const {
  std::vector<Token> all;
  for (int64_t b = 0; b < paging.batch; ++b) {
    const int64_t first = cu_seqlens_q.integer(b);
    const int64_t count = queries(b);
    const int64_t cached = paging.keys(b) - count;
    for (int64_t i = 0; i < count; ++i) all.push_back({first + i, b, cached + i});
  }
  return all;
}

std::vector<Token> CompressKvArgs::closing_tokens() const {
  std::vector<Token> closing = new_tokens();
  std::erase_if(closing, [&](const Token& token) { return !closes(token); });
  return closing;
}

SlotMapping CompressKvArgs::closing_slots() const {
  std::vector<int64_t> slots(mapping.slots.shape[0], -1);
  for (const Token& token : closing_tokens()) {
    if (token.row < std::ssize(slots)) slots[token.row] = mapping.slots.integer(token.row);
  }
  return {Tensor::of(DType::i64, slots), mapping.reserved};
}

}  // namespace attncheck
