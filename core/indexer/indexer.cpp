#include "core/indexer/indexer.h"

#include <algorithm>

#include "core/error.h"
#include "core/indexer/topk.h"
#include "core/limits.h"

namespace attncheck {
namespace {

Names joined(Names names, const Names& more) {
  names.insert(names.end(), more.begin(), more.end());
  return names;
}

}  // namespace

IndexerArgs IndexerArgs::read(const Tensors& inputs, const Params& params) {
  Params given = params;
  Arguments in(
      inputs, given,
      joined(IndexProjectArgs::kInputs, {"cache", "slot_mapping", "block_table", "seq_lens", "cu_seqlens_q"}),
      joined(IndexProjectArgs::kParams,
             {"k", "format", "pow2_scale", "form", "chunk_rows", "ranks", "reserved_slot"}));
  IndexerArgs a;
  a.form = enum_named<IndexerForm>("form", in.choice("form", "paged", kIndexerFormNames), kIndexerFormNames);
  if (!a.is_quantized()) {
    in.flag("hadamard", false);  // a bad value is still an error
    given["hadamard"] = false;
  }
  a.project = IndexProjectArgs::read(in);
  a.scaling = BlockScaling::read(in);
  a.k = read_k(in);
  a.chunk_rows = in.integer("chunk_rows", 0, 0);
  a.ranks = in.integer("ranks", 1, 1);
  expect_size("parameter 'ranks'", a.ranks, 1, kMostRanks);
  a.mapping = SlotMapping::read(in, params, a.tokens());
  if (a.is_quantized()) {
    const IndexCache cache = IndexCache::read(in, a.project.head_dim());
    a.cache = cache.bytes;
    a.requests = PagedRequests::read(in, a.cache.shape[0], cache.page_size);
  } else {
    a.cache = in.tensor("cache", {DType::bf16}, {{"pages"}, {"P"}, {"d", a.project.head_dim()}});
    expect_size("the page size", a.cache.shape[1], 1, limits::kTokens);
    a.requests = PagedRequests::read(in, a.cache.shape[0], a.cache.shape[1]);
  }
  a.params = in.filled();
  return a;
}

void IndexerArgs::check_values() const {
  mapping.check(cache, page_size());
  requests.check_values(tokens(), "hidden");
  used_projection().check_values();
  if (is_keys_only()) return;
  std::vector<int64_t> replaced;
  for (const SlotMapping::Store& store : mapping.stores()) replaced.push_back(store.slot);
  std::ranges::sort(replaced);
  requests.check_keys(keys_in(cache), replaced);
}

std::vector<Output> IndexerArgs::outputs() const {
  const Shape per_head{tokens(), project.heads()};
  std::vector<Output> all{{"indices", DType::i32, {tokens(), k}},
                          {"cache", cache.dtype, cache.shape},
                          {"q_codes", code_type(), {tokens(), project.heads(), project.head_dim()}, true},
                          {"weights", DType::f32, per_head, true},
                          {"logits", DType::f32, {tokens(), requests.columns()}, true}};
  if (is_quantized()) all.push_back({"q_scales", DType::f32, per_head, true});
  return all;
}

KeyPages IndexerArgs::keys_in(const Tensor& some_cache) const {
  if (!is_quantized()) return {some_cache, std::nullopt};
  return KeyPages::of({some_cache, project.head_dim(), page_size()}, scaling.format);
}

bool IndexerArgs::is_keys_only() const {
  for (int64_t b = 0; b < requests.paging.batch; ++b) {
    if (requests.queries(b) > 0 && requests.paging.keys(b) > k) return false;
  }
  return true;
}

std::vector<int64_t> IndexerArgs::unused_tokens() const {
  const std::vector<KeyWindow> all = windows();
  std::vector<int64_t> unused;
  for (int64_t t = 0; t < tokens(); ++t) {
    if (all[t].end == 0 && !mapping.is_stored(t)) unused.push_back(t);
  }
  return unused;
}

IndexProjectArgs IndexerArgs::used_projection() const {
  IndexProjectArgs used = project;
  const std::vector<int64_t> unused = unused_tokens();
  if (unused.empty()) return used;
  const auto clear = [&](Tensor& rows) {
    rows = rows.clone();
    for (const int64_t t : unused) rows.slice(0, t, t + 1).fill(0);
  };
  for (Tensor* rows : {&used.hidden, &used.q_latent, &used.positions}) clear(*rows);
  if (used.hidden_scale) clear(*used.hidden_scale);
  return used;
}

// Each product is compared by way of a quotient, so nothing overflows.
int64_t engine_chunk_rows(int64_t tokens, int64_t keys, int64_t free_bytes, int64_t total_bytes) {
  constexpr int64_t kLeastPairs = 8'000'000;
  constexpr int64_t kMost = int64_t{1} << 56;
  expect_size("the number of tokens", tokens, 0, kMost);
  expect_size("the number of keys", keys, 0, kMost);
  expect_size("the total memory", total_bytes, 0, kMost);
  expect_size("the free memory", free_bytes, 0, total_bytes);
  if (keys == 0 || tokens < ceil_div(kLeastPairs, keys)) return 0;
  const int64_t rows_that_fit = free_bytes / (8 * keys);  // twice over, at 4 bytes a logit
  const bool chunks = tokens > rows_that_fit || tokens > 3 * total_bytes / (40 * keys);
  return chunks ? std::clamp<int64_t>(rows_that_fit, 1, tokens) : 0;
}

}  // namespace attncheck
