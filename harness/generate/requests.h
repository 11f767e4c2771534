// The requests of a generated batch.
#pragma once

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

std::vector<int64_t> integers_of(const Tensor& lengths);
std::vector<int64_t> lengths_of(const Requests& requests, int64_t RequestSpec::* length);
std::vector<int64_t> offsets_of(const Requests& requests, int64_t RequestSpec::* length);  // 0, then sums
int64_t most_keys(const Requests& requests);
bool has_more_queries_than_keys(const Requests& requests);

}  // namespace attncheck
