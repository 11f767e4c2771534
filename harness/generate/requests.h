// The requests of a generated batch: how their lengths are drawn, and how they shrink.
#pragma once

#include <functional>
#include <vector>

#include "harness/generate/setting_rows.h"

namespace attncheck {

struct RequestSpec {
  int64_t id = 0;  // keys its values, and survives shrinking
  int64_t queries = 0;
  int64_t keys = 0;

  int64_t cached() const { return keys > queries ? keys - queries : 0; }  // the keys before its queries
  bool operator==(const RequestSpec&) const = default;

  // batch, lq, lk and lq_above_lk, as a case's requests show them.
  static SettingRows<NoSpec, std::vector<RequestSpec>> settings();
};

using Requests = std::vector<RequestSpec>;

// `batch` requests, whose lengths are the proposed ones wherever the settings lk and lq allow those. If the
// draw was given a batch, they are its requests instead.
using ProposeKeys = std::function<int64_t(int64_t id)>;
using ProposeQueries = std::function<int64_t(int64_t id, int64_t keys)>;
Requests draw_requests(Draw& d, int64_t batch, const ProposeKeys& keys, const ProposeQueries& queries);
Requests given_requests(Draw& d);

// Tells the draw the batch as it is now, and rules it out if the settings do not allow it.
void require_requests(Draw& d, const Requests& requests);

// A length from `least` to `most`. Half the time it is moved to within one of a multiple of one of the units.
int64_t near_edge(Draw& d, int64_t least, int64_t most, const std::vector<int64_t>& units);

// Within one of the end of a tile, among the first `tiles`. Unlike near_edge, it picks the tile's size first,
// and so meets the edges of large tiles as often as those of small ones.
int64_t at_edge(Draw& d, const std::vector<int64_t>& tile_sizes, int64_t tiles);

// The batches that are one step simpler. With `keys_cover_queries`, no step leaves a request that has more
// queries than keys, unless it had before.
std::vector<Requests> fewer_requests(const Requests& requests);
std::vector<Requests> shorter_requests(const Requests& requests, bool keys_cover_queries);

std::vector<int64_t> integers_of(const Tensor& lengths);
std::vector<int64_t> lengths_of(const Requests& requests, int64_t RequestSpec::* length);
std::vector<int64_t> offsets_of(const Requests& requests, int64_t RequestSpec::* length);  // 0, then sums
int64_t most_keys(const Requests& requests);
bool has_more_queries_than_keys(const Requests& requests);

}  // namespace attncheck
