#include "harness/ops/indexer/index_batch.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <set>

#include "core/error.h"
#include "core/limits.h"
#include "core/microscaling.h"
#include "harness/generate/pages.h"
#include "harness/generate/schedule.h"

namespace attncheck {
namespace {

constexpr int64_t kLongestContext = 262144;
constexpr int64_t kStubKeys = 2;
constexpr int64_t kMostLogits = int64_t{1} << 24;
constexpr int64_t kMostNumbers = 4'000'000'000;

// In tokens, of which the last few may be too few for a key.
int64_t propose_keys(Draw& d, const IndexBatch::Sizes& sizes, int64_t page_size, int64_t most_tokens) {
  const int64_t most = std::max<int64_t>(most_tokens / sizes.ratio, 1);
  const int64_t keys = d.chance(0.08)  ? d.between(0, 1)
                       : d.chance(0.2) ? sizes.edge + d.between(-1, 1)
                       : d.chance(0.3) ? at_edge(d, {page_size, 16, 64, 256, 512}, 3)
                                       : sizes.edge + d.log_between(1, most);
  const int64_t open = sizes.ratio > 1 && d.chance(0.7) ? d.between(1, sizes.ratio - 1) : 0;
  return std::min({keys, sizes.edge + most, sizes.most_keys}) * sizes.ratio + open;
}

// Decode, a few draft tokens, a chunk, or the whole prompt.
int64_t propose_queries(Draw& d, int64_t keys, int64_t most) {
  const int64_t queries = d.chance(0.05)  ? 0
                          : d.chance(0.3) ? 1
                          : d.chance(0.5) ? d.between(2, 9)
                          : d.chance(0.5) ? d.log_between(1, std::max<int64_t>(keys, 1))
                                          : keys;
  return std::min({queries, keys, std::max<int64_t>(most, 1)});
}

std::string range_text(const std::vector<int64_t>& values, std::string_view one, std::string_view many = {}) {
  if (values.empty()) return count_of(0, one, many);
  const auto [least, most] = std::ranges::minmax(values);
  return (least < most ? fmt::format("{} to ", least) : "") + count_of(most, one, many);
}

bool shares_first_pages(const PagedRequests& requests) {
  const Paging& paging = requests.paging;
  std::set<int64_t> first_pages;
  for (int64_t b = 0; b < paging.batch; ++b) {
    if (requests.keys(b) > 0 && !first_pages.insert(paging.page(b, 0)).second) return true;
  }
  return false;
}

// Reads a setting that only a paged case has.
template <class Read>
auto if_paged(Read read) {
  return [read](const IndexBatchArgs& a) { return a.paged ? std::optional(read(a)) : std::nullopt; };
}

}  // namespace

Requests IndexBatchArgs::requests() const {
  Requests all;
  for (int64_t b = 0; b < paged->paging.batch; ++b)
    all.push_back({b, paged->queries(b), paged->paging.keys(b)});
  return all;
}

CaseInfo IndexBatchArgs::describe(int64_t cache_width, const Contract& contract) const {
  const Requests all = requests();
  return {.summary =
              fmt::format("{}: {}, {}; page {}", count_of(std::ssize(all), "request"),
                          range_text(lengths_of(all, &RequestSpec::queries), "query", "queries"),
                          range_text(lengths_of(all, &RequestSpec::keys), paged->ratio > 1 ? "token" : "key"),
                          paged->paging.page_size),
          .row_tensors = cache_width % contract.alignment == 0 ? Names{"cache"} : Names{},
          .caches = {"cache"},
          .tables = {"block_table"}};
}

SettingRows<IndexBatch, IndexBatchArgs> IndexBatch::settings() {
  using S = IndexBatch;
  using A = IndexBatchArgs;
  SettingRows<S, A> rows;
  rows.add_part(RequestSpec::settings(), kNoSpec, if_paged([](const A& a) { return a.requests(); }));
  rows.add(Setting::integer("page_size", 1, limits::kTokens))
      .classes(size_classes::kPageSize)
      .tile(size_classes::kPageTile)
      .read(if_paged([](const A& a) { return a.paged->paging.page_size; }));
  rows.add(Setting::flag("padding"))
      .read(if_paged(
          [](const A& a) { return a.paged->cu_seqlens_q.integer(a.paged->paging.batch) < a.tokens; }))
      .shown();
  rows.add(Setting::flag("shared_pages")).member(&S::shared_pages).read(if_paged([](const A& a) {
    return shares_first_pages(*a.paged);
  }));
  rows.add_index_dtype().member(&S::index_dtype);
  return rows;
}

int64_t IndexBatch::propose_long_keys(Draw& d, const DrawContext& context) {
  if (d.given().batch != nullptr) {
    const int64_t keys = most_keys(given_requests(d));
    return keys > kLongIndexContext ? keys : 0;
  }
  const bool full = context.size == Size::full;
  const bool longest = is_due(context, 50, 19);
  if (!d.flag("long_context", longest || is_due(context, 10, 4) ? 1 : full ? 0.2 : 0)) return 0;
  return longest ? kLongestContext
                 : d.log_between(kLongIndexContext + 1, full ? kLongestContext / 2 + 1 : 9000);
}

IndexBatch IndexBatch::draw(Draw& d, const DrawContext& context, Sizes sizes) {
  const bool full = context.size == Size::full;
  sizes.tokens = std::min(sizes.tokens, kMostLogits / (sizes.long_keys + 1));  // every row has its columns
  IndexBatch s;
  s.ratio = sizes.ratio;
  s.index_dtype = dtype_named(d.choice("index_dtype", {{"i32", 4}, {"i64", 1}}));
  s.spare = d.one_of({0, 1, 1, 3});
  bool lq_above_lk = false;
  if (sizes.paged) {
    s.page_size = d.integer("page_size", [&] {
      return round_up(d.chance(0.8) ? d.one_of({64, 64, 1}) : d.log_between(2, 130), sizes.page_unit);
    });
    s.padding = d.flag("padding", 0.15) ? d.between(1, 3) : 0;
    s.shared_pages = d.flag("shared_pages", 0.25);
    lq_above_lk = d.flag("lq_above_lk", 0.15);
  } else {
    for (const char* name : {"page_size", "padding", "shared_pages", "lq_above_lk"}) d.leave_out(name);
  }
  const int64_t batch = d.integer("batch", [&]() -> int64_t {
    if (sizes.long_keys > 0)
      return d.between(lq_above_lk ? 2 : 1, sizes.long_keys == kLongestContext && !full ? 1 : 3);
    if (is_empty_case(context) && d.chance(0.9)) return 0;  // not always, since a pin may rule it out
    return (lq_above_lk || s.shared_pages ? 1 : 0) + d.log_between(1, full ? 48 : 5);
  });
  const int64_t lead = d.between(0, batch - 1);  // it has a query, and is the long one
  const auto is_stub = [&](int64_t id) {
    return lq_above_lk && id == (lead + 1) % batch;
  };  // it pads a batch
  const auto least_cached = [&](int64_t id) { return s.shared_pages && id < 2 ? s.page_size * s.ratio : 0; };
  const int64_t pairs = sizes.pairs * s.ratio / std::max<int64_t>(batch, 1);
  const auto keys_of = [&](int64_t id) {
    if (id == lead && sizes.long_keys > 0) return sizes.long_keys;
    if (is_stub(id)) return d.between(0, kStubKeys);
    const int64_t keys = propose_keys(
        d, sizes, s.page_size,
        std::clamp<int64_t>(pairs / 2, 1,
                            full ? kLongIndexContext : std::min(1200 * s.ratio, kLongIndexContext)));
    const int64_t least = std::max(id == lead ? std::max((sizes.edge + 1) * s.ratio, sizes.least_queries) : 0,
                                   least_cached(id) > 0 ? least_cached(id) + 3 : 0);
    return std::min(std::max(std::min(keys, kLongIndexContext), least), sizes.most_keys);
  };
  const auto queries_of = [&](int64_t id, int64_t keys) {
    // Where a pin has made it long, so many queries are costly, and come only if they were asked for.
    if (is_stub(id) && (keys <= kStubKeys || !d.allowed().allows("lq_above_lk", false)))
      return keys + d.between(2, 5);
    const int64_t most = std::min(pairs / (keys + 1), sizes.tokens / batch);
    const int64_t queries = propose_queries(d, std::max<int64_t>(keys - least_cached(id), 0), most);
    return std::max(queries, id == lead ? std::min(sizes.least_queries, keys) : 0);
  };
  s.requests = draw_requests(d, batch, keys_of, queries_of);
  d.require("lq_above_lk", has_more_queries_than_keys(s.requests));
  d.require("long_context", s.longest() > kLongIndexContext);
  for (const char* name : {"batch", "lq", "lk"}) {
    if (!sizes.paged) d.require_each(name, {});  // the case has only rows, and shows no requests
  }
  const bool given = d.given().batch != nullptr;
  if (std::max(s.tokens(), 128 * std::ssize(s.requests)) > kMostNumbers / (s.longest() + s.page_size))
    d.rule_out(given ? "at most 4e9 numbers in a case" : "lk");
  if (given && s.shared_pages) {
    const auto has_page = [&](const RequestSpec& request) {
      return request.cached() >= s.page_size * s.ratio;
    };
    d.require("shared_pages", has_page(s.requests[0]) && std::ranges::count_if(s.requests, has_page) > 1);
  }
  return s;
}

std::vector<IndexBatch> IndexBatch::shrinks() const {
  using S = IndexBatch;
  Shrinks<S> shrinks(*this);
  shrinks.set_each(&S::requests, fewer_requests(requests));
  shrinks.set_each(&S::requests, shorter_requests(requests, /*keys_cover_queries=*/true));
  for (const auto count : {&S::padding, &S::spare}) shrinks.set(count, 0);
  settings_of<S>().shrink(shrinks);
  shrinks.lower_to(&S::page_size, {1, 16});
  return shrinks.take();
}

int64_t IndexBatch::tokens() const {
  return std::accumulate(requests.begin(), requests.end(), padding,
                         [](int64_t sum, const RequestSpec& request) { return sum + request.queries; });
}

PagedRequests IndexBatch::add_tables(Tensors& inputs, KeyedRandom random, Poison poison) const {
  PageOptions options{.page_keys = page_size, .spare = spare, .shuffle = random};
  Requests in_keys = requests;
  for (RequestSpec& request : in_keys) {  // only whole pages of cached keys are shared
    const int64_t common = shared_pages ? std::min(request.cached(), requests[0].cached()) : 0;
    options.shared.push_back(common / ratio / page_size);
    request.keys /= ratio;
  }
  const PageTable pages(in_keys, options);
  const Tensor table = inputs["block_table"] =
      Tensor::full(index_dtype, pages.block_table_shape(), poison_value(index_dtype, poison));
  pages.write_block_table(table);
  return {inputs["cu_seqlens_q"] = Tensor::of(index_dtype, offsets_of(requests, &RequestSpec::queries)),
          {KeyForm::block_table,
           std::ssize(requests),
           pages.pages(),
           page_size,
           {},
           table,
           inputs["seq_lens"] = Tensor::of(index_dtype, lengths_of(requests, &RequestSpec::keys))},
          ratio};
}

uint8_t unused_e8m0(Poison poison) {
  return poison == Poison::nan ? e8m0::kNanCode : e8m0::encode(poison_value(DType::f32, poison));
}

IndexCache unused_cache(const Paging& paging, int64_t head_dim, DType format, Poison poison, IndexForm form) {
  IndexCache cache = IndexCache::zeros(paging.pages, paging.page_size, head_dim, form);
  if (form == IndexForm::mxfp4) {
    cache.bytes.fill(kUnusedFp4Codes);
    cache.scale_bytes().fill(unused_e8m0(poison));
    return cache;
  }
  const auto code = static_cast<int>(encode(format_of(format), poison_value(format, poison)));
  std::memset(cache.bytes.data, code, cache.bytes.bytes());
  const auto scale = static_cast<float>(poison_value(DType::f32, poison));
  for (int64_t slot = 0; slot < paging.pages * paging.page_size; ++slot)
    std::memcpy(cache.scale_at(slot), &scale, sizeof scale);
  return cache;
}

void store_key(const KeyPages& keys, Slot slot, std::span<double> codes, double scale) {
  if (keys.scale_bytes) {
    const auto narrow = static_cast<float>(scale);
    std::memcpy(keys.scale_bytes->at(slot.page, slot.offset), &narrow, sizeof narrow);
  } else {
    for (double& code : codes) code *= scale;
  }
  if (keys.form != IndexForm::shuffled) {
    keys.codes.write_row(keys.codes.at(slot.page, slot.offset), codes.data());
    return;
  }
  for (int64_t tile = 0; tile < keys.codes.shape[3]; ++tile)
    keys.codes.write_row(keys.tile_row(slot, tile), codes.data() + tile * kShuffleTile);
}

}  // namespace attncheck
