#include "harness/ops/indexer/non_finite_scores.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "core/error.h"
#include "harness/ops/indexer/index_batch.h"
#include "reference/indexer/topk.h"

namespace attncheck {
namespace {

Tensor scores_in_window(const TopkArgs& a, int64_t row) {
  return a.logits.select(0, row).slice(0, a.start(row), a.start(row) + a.lengths.integer(row));
}

// A token's rows of the inputs that hold values.
std::vector<Tensor> values_of_token(const IndexerArgs& a, int64_t token) {
  std::vector<Tensor> rows{a.project.q_latent.select(0, token), a.project.hidden.select(0, token)};
  if (a.project.hidden_scale) rows.push_back(a.project.hidden_scale->select(0, token));
  return rows;
}

bool is_finite_token(const IndexerArgs& a, int64_t token) {
  return std::ranges::all_of(values_of_token(a, token),
                             [](const Tensor& row) { return row.first_non_finite(row.data) < 0; });
}

// Those of a request's tokens that are stored or scored, and not finite.
std::vector<int64_t> spoiled_tokens(const IndexerArgs& a, int64_t request) {
  const int64_t end = a.requests.cu_seqlens_q.integer(request + 1);
  std::vector<int64_t> tokens;
  for (int64_t t = a.requests.cu_seqlens_q.integer(request); t < end; ++t) {
    const bool is_scored = end - t <= a.requests.paging.keys(request);
    if ((a.mapping.is_stored(t) || is_scored) && !is_finite_token(a, t)) tokens.push_back(t);
  }
  return tokens;
}

// The token that goes to each slot.
std::map<int64_t, int64_t> writers_of(const IndexerArgs& a) {
  std::map<int64_t, int64_t> writers;
  for (const SlotMapping::Store& store : a.mapping.stores()) writers[store.slot] = store.token;
  return writers;
}

void copy_key(const KeyPages& from, const KeyPages& to, Slot slot) {
  const auto entry = [&](const Tensor& pages) { return pages.select(0, slot.page).select(0, slot.offset); };
  entry(to.codes).copy_from(entry(from.codes));
  if (from.scale_bytes && to.scale_bytes) entry(*to.scale_bytes).copy_from(entry(*from.scale_bytes));
}

void spoil_cached_key(const IndexerArgs& a, Slot slot, KeyedRandom random) {
  const KeyPages keys = a.keys_in(a.cache);
  if (keys.scale_bytes && random("scale").chance(0.5)) {
    std::vector<double> codes(a.project.head_dim(), 1);
    store_key(keys, slot, codes, random("infinite").chance(0.5) ? kInfinity : kNaN);
  } else {
    spoil_values(keys.codes.select(0, slot.page).select(0, slot.offset), 0, !a.is_quantized(), random);
  }
}

}  // namespace

void NonFiniteTopk::spoil(const TopkArgs& a, KeyedRandom random) {
  std::vector<int64_t> choosing, others;  // a row of at most k keys needs no scores
  for (int64_t row = 0; row < a.tokens(); ++row) {
    const int64_t length = a.lengths.integer(row);
    if (length > 0) (length > a.k ? choosing : others).push_back(row);
  }
  for_some_rows(choosing.empty() ? others : choosing, random, [&](int64_t row, KeyedRandom own) {
    spoil_values(scores_in_window(a, row), own("place").below(a.lengths.integer(row)), false, own);
  });
}

std::vector<int64_t> NonFiniteTopk::rows(const TopkArgs& a) {
  std::vector<int64_t> found;
  for (int64_t row = 0; row < a.tokens(); ++row) {
    const int64_t length = a.lengths.integer(row);
    const bool is_valid = length >= 0 && a.start(row) >= 0 && length <= a.logits.shape[1] - a.start(row);
    if (is_valid && !a.is_finite(row) &&
        std::ranges::any_of(a.window(row), [](double score) { return std::isnan(score); }))
      found.push_back(row);
  }
  return found;
}

void NonFiniteTopk::make_finite(const TopkArgs& a, int64_t row) {
  const Tensor scores = scores_in_window(a, row);
  for (int64_t j = 0; j < scores.shape[0]; ++j) {
    if (std::isnan(scores.real(j))) scores.write(scores.at(j), 0);
  }
}

Verdict NonFiniteTopk::judge_range(const TopkArgs& a, int64_t row, const Tensors& actual) {
  const Tensor& indices = actual.at("indices");
  std::vector<int64_t> places(a.lengths.integer(row));
  std::iota(places.begin(), places.end(), 0);
  std::vector<int64_t> names = reference::listed_tokens(a, row, places);
  std::ranges::sort(names);
  for (int64_t column = 0; column < a.width(); ++column) {
    const int64_t name = indices.integer(row, column);
    if (name == -1 || std::ranges::binary_search(names, name)) continue;
    return out_of_range("indices", indices, {row, column},
                        fmt::format("-1 or one of the row's {}", count_of(std::ssize(names), "key")));
  }
  return {};
}

// Those rows become empty.
bool NonFiniteTopk::excuse(const TopkArgs& a, const std::vector<int64_t>& rows, Case& finite,
                           const Tensors& actual) {
  for (const int64_t row : rows) {
    finite.inputs.at("lengths").slice(0, row, row + 1).fill(0);
    if (a.positions) finite.inputs.at("positions").slice(0, row, row + 1).fill(a.expand - 1);
    actual.at("indices").select(0, row).fill(-1);
  }
  return true;
}

// In a query, in a new token's key and gates, or in a cached key.
void NonFiniteIndexer::spoil(const IndexerArgs& a, KeyedRandom random) {
  const Paging& paging = a.requests.paging;
  std::vector<int64_t> choosing, others;
  for (int64_t b = 0; b < paging.batch; ++b) {
    if (a.requests.queries(b) > 0 && paging.keys(b) > 0)
      (paging.keys(b) > a.k ? choosing : others).push_back(b);
  }
  for_some_rows(choosing.empty() ? others : choosing, random, [&](int64_t b, KeyedRandom own) {
    const int64_t cached = paging.keys(b) - a.requests.queries(b);
    if (cached > 0 && !a.is_keys_only() && own("cached").chance(0.35)) {
      spoil_cached_key(a, paging.locate(b, own("key").below(cached)), own);
      return;
    }
    const int64_t back = own("token").below(std::min(a.requests.queries(b), paging.keys(b)));
    const Tensor row =
        values_of_token(a, a.requests.cu_seqlens_q.integer(b + 1) - 1 - back).at(own("input").below(2));
    spoil_values(row, own("place").below(row.shape[0]), !is_fp8(row.dtype), own);
  });
}

std::vector<int64_t> NonFiniteIndexer::rows(const IndexerArgs& a) {
  a.mapping.check(a.cache, a.page_size());
  a.requests.check_values(a.tokens(), "hidden");
  const std::map<int64_t, int64_t> writers = writers_of(a);
  const KeyPages keys = a.keys_in(a.cache);
  const Paging& paging = a.requests.paging;
  const bool is_scored = !a.is_keys_only();
  std::vector<int64_t> found;
  for (int64_t b = 0; b < paging.batch; ++b) {
    bool is_spoiled = !spoiled_tokens(a, b).empty();
    for (int64_t j = 0; is_scored && !is_spoiled && a.requests.queries(b) > 0 && j < paging.keys(b); ++j) {
      const Slot slot = paging.locate(b, j);
      const auto writer = writers.find(slot.page * a.page_size() + slot.offset);
      is_spoiled = writer == writers.end() ? !keys.is_finite(slot) : !is_finite_token(a, writer->second);
    }
    if (is_spoiled) found.push_back(b);
  }
  return found;
}

void NonFiniteIndexer::make_finite(const IndexerArgs& a, int64_t row) {
  for (const int64_t token : spoiled_tokens(a, row)) {
    for (const Tensor& values : values_of_token(a, token)) values.fill(1);
  }
  const KeyPages keys = a.keys_in(a.cache);
  std::vector<double> codes(a.project.head_dim(), 1);
  for (int64_t j = 0; j < a.requests.paging.keys(row); ++j) {
    if (const Slot slot = a.requests.paging.locate(row, j); !keys.is_finite(slot))
      store_key(keys, slot, codes, 1);
  }
}

Verdict NonFiniteIndexer::judge_range(const IndexerArgs& a, int64_t row, const Tensors& actual) {
  const Tensor& indices = actual.at("indices");
  const int64_t end = a.requests.cu_seqlens_q.integer(row + 1);
  for (int64_t t = a.requests.cu_seqlens_q.integer(row); t < end; ++t) {
    const int64_t seen = std::max<int64_t>(a.requests.paging.keys(row) - (end - 1 - t), 0);
    for (int64_t column = 0; column < a.k; ++column) {
      if (const int64_t key = indices.integer(t, column); key >= -1 && key < seen) continue;
      return out_of_range("indices", indices, {t, column},
                          fmt::format("-1 or one of the row's {}", count_of(seen, "key")));
    }
  }
  return {};
}

// Those requests lose their keys, and their spoiled tokens are stored nowhere. Of the cache, only the slots
// that get or keep a spoiled key go unjudged.
bool NonFiniteIndexer::excuse(const IndexerArgs& a, const std::vector<int64_t>& rows, Case& finite,
                              const Tensors& actual) {
  finite.inputs["cache"] = a.cache;
  const KeyPages before = a.keys_in(a.cache);
  const KeyPages after = a.keys_in(actual.at("cache"));
  const std::map<int64_t, int64_t> writers = writers_of(a);
  const Tensor& offsets = a.requests.cu_seqlens_q;
  for (const int64_t b : rows) {
    finite.inputs.at("seq_lens").slice(0, b, b + 1).fill(0);
    actual.at("indices").slice(0, offsets.integer(b), offsets.integer(b + 1)).fill(-1);
    for (const int64_t t : spoiled_tokens(a, b)) {
      if (!a.mapping.is_stored(t)) continue;
      const int64_t slot = a.mapping.slots.integer(t);
      finite.inputs.at("slot_mapping").slice(0, t, t + 1).fill(-1);
      copy_key(before, after, {slot / a.page_size(), slot % a.page_size()});
    }
    for (int64_t j = 0; j < a.requests.paging.keys(b); ++j) {
      const Slot slot = a.requests.paging.locate(b, j);
      if (!before.is_finite(slot) && !writers.contains(slot.page * a.page_size() + slot.offset))
        copy_key(before, after, slot);
    }
  }
  return true;
}

}  // namespace attncheck
