#pragma once

#include <numeric>
#include <utility>
#include <vector>

#include "core/keyed_random.h"

namespace attncheck {

// 0 ... count - 1 in a random order.
inline std::vector<int64_t> random_order(int64_t count, KeyedRandom random) {
  std::vector<int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (int64_t i = count - 1; i > 0; --i) std::swap(order[i], order[random[i].below(i + 1)]);
  return order;
}

}  // namespace attncheck
