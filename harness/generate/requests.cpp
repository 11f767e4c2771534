#include "harness/generate/requests.h"

#include <algorithm>

#include "core/limits.h"

namespace attncheck {

SettingRows<NoSpec, Requests> RequestSpec::settings() {
  SettingRows<NoSpec, Requests> rows;
  rows.add(Setting::integer("batch", 0, limits::kRequests)).read([](const Requests& all) {
    return std::ssize(all);
  });
  rows.add(Setting::integer("lq", 0, limits::kTokens)).read([](const Requests& all) {
    return lengths_of(all, &RequestSpec::queries);
  });
  rows.add(Setting::integer("lk", 0, limits::kTokens)).read([](const Requests& all) {
    return lengths_of(all, &RequestSpec::keys);
  });
  rows.add(Setting::flag("lq_above_lk")).read(has_more_queries_than_keys);
  return rows;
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
