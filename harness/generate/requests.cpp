#include "harness/generate/requests.h"

#include <algorithm>

#include "core/limits.h"

namespace attncheck {
namespace {

// So many requests are worth shrinking one by one. A larger batch is cut by halves first.
constexpr int64_t kFewRequests = 8;
constexpr int64_t kMostTakenSingly = 16;  // each step copies the batch

}  // namespace

SettingRows<NoSpec, Requests> RequestSpec::settings() {
  SettingRows<NoSpec, Requests> rows;
  rows.add(Setting::integer("batch", 0, limits::kRequests))
      .classes(size_classes::kBatch)
      .read([](const Requests& all) { return std::ssize(all); });
  rows.add(Setting::integer("lq", 0, limits::kTokens))
      .classes(size_classes::kQueries)
      .read([](const Requests& all) { return lengths_of(all, &RequestSpec::queries); });
  rows.add(Setting::integer("lk", 0, limits::kTokens))
      .classes(size_classes::kKeys)
      .tile(size_classes::kKeyTile)
      .read([](const Requests& all) { return lengths_of(all, &RequestSpec::keys); });
  rows.add(Setting::flag("lq_above_lk")).read(has_more_queries_than_keys);
  return rows;
}

Requests draw_requests(Draw& d, int64_t batch, const ProposeKeys& keys, const ProposeQueries& queries) {
  if (d.given().batch != nullptr) return given_requests(d);
  Requests requests;
  for (int64_t id = 0; id < batch; ++id) {
    const int64_t lk = d.integer("lk", [&] { return keys(id); });
    const int64_t lq = d.integer("lq", [&] { return queries(id, lk); });
    requests.push_back({id, lq, lk});
  }
  return requests;
}

Requests given_requests(Draw& d) {
  Requests requests;
  for (const auto& [queries, keys] : d.given().batch->requests)
    requests.push_back({std::ssize(requests), queries, keys});
  require_requests(d, requests);
  return requests;
}

void require_requests(Draw& d, const Requests& requests) {
  const auto require = [&](const char* name, int64_t RequestSpec::* length) {
    const std::vector<int64_t> lengths = lengths_of(requests, length);
    d.require_each(name, {lengths.begin(), lengths.end()});
  };
  if (d.allowed().has("lq")) require("lq", &RequestSpec::queries);
  require("lk", &RequestSpec::keys);
  d.require("batch", std::ssize(requests));
}

int64_t near_edge(Draw& d, int64_t least, int64_t most, const std::vector<int64_t>& units) {
  const int64_t length = d.log_between(least, most);
  const int64_t unit = d.one_of(units);
  const int64_t edge = std::max<int64_t>(1, (length + unit / 2) / unit) * unit + d.between(-1, 1);
  return d.chance(0.5) && edge >= least && edge <= most ? edge : length;
}

int64_t at_edge(Draw& d, const std::vector<int64_t>& tile_sizes, int64_t tiles) {
  const int64_t size = d.one_of(tile_sizes);
  const int64_t end = size * d.between(1, tiles);
  return end + d.between(-1, 1);
}

std::vector<Requests> fewer_requests(const Requests& requests) {
  const int64_t batch = std::ssize(requests);
  Shrinks<Requests> shrinks(requests);
  if (batch <= kFewRequests) {
    for (const RequestSpec& request : requests) shrinks.change([&](Requests& all) { all = {request}; });
  } else {
    shrinks.lower(batch, 1, [](Requests& all, int64_t kept) { all.resize(kept); });
    shrinks.lower(batch, 1, [](Requests& all, int64_t kept) { all.erase(all.begin(), all.end() - kept); });
  }
  for (int64_t b = 0; batch > 2 && b < std::min(batch, kMostTakenSingly); ++b)
    shrinks.change([b](Requests& all) { all.erase(all.begin() + b); });
  return shrinks.take();
}

std::vector<Requests> shorter_requests(const Requests& requests, bool keys_cover_queries) {
  const int64_t batch = std::ssize(requests);
  Shrinks<Requests> shrinks(requests);
  if (batch > kFewRequests) {
    shrinks.lower(most_keys(requests), 0, [](Requests& all, int64_t most) {
      for (RequestSpec& r : all) r = {r.id, std::min(r.queries, most), std::min(r.keys, most)};
    });
  }
  for (int64_t b = 0; b < std::min(batch, kMostTakenSingly); ++b) {
    const RequestSpec& r = requests[b];
    const int64_t common = std::min(r.queries, r.keys);
    // Together first, which keeps the queries' positions.
    shrinks.lower(common, 1, [&](Requests& all, int64_t kept) {
      all[b] = {r.id, r.queries - (common - kept), r.keys - (common - kept)};
    });
    shrinks.lower(r.queries, 1, [b](Requests& all, int64_t queries) { all[b].queries = queries; });
    shrinks.lower(r.keys, keys_cover_queries ? common : std::min<int64_t>(r.queries, 1),
                  [b](Requests& all, int64_t keys) { all[b].keys = keys; });
  }
  return shrinks.take();
}

std::vector<int64_t> integers_of(const Tensor& lengths) {
  std::vector<int64_t> values(lengths.shape[0]);
  for (int64_t i = 0; i < lengths.shape[0]; ++i) values[i] = lengths.integer(i);
  return values;
}

std::vector<int64_t> lengths_of(const Requests& requests, int64_t RequestSpec::* length) {
  std::vector<int64_t> lengths;
  for (const RequestSpec& request : requests) lengths.push_back(request.*length);
  return lengths;
}

std::vector<int64_t> offsets_of(const Requests& requests, int64_t RequestSpec::* length) {
  std::vector<int64_t> offsets{0};
  for (const RequestSpec& request : requests) offsets.push_back(offsets.back() + request.*length);
  return offsets;
}

int64_t most_keys(const Requests& requests) {
  return requests.empty() ? 0 : std::ranges::max(requests, {}, &RequestSpec::keys).keys;
}

bool has_more_queries_than_keys(const Requests& requests) {
  return std::ranges::any_of(requests,
                             [](const RequestSpec& request) { return request.queries > request.keys; });
}

}  // namespace attncheck
