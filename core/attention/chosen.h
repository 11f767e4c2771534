// The input `chosen` of one request, as sorted lists of blocks without their padding.
#pragma once

#include <algorithm>
#include <mutex>
#include <span>
#include <vector>

#include "core/tensor.h"

namespace attncheck {

// The lists are sorted at their first use, which may come from any thread.
class ChosenBlocks {
 public:
  // `entries` is [Lq,1 or Hk,k].
  explicit ChosenBlocks(Tensor entries) : entries_(std::move(entries)) {}

  // Rejects a block that repeats in a list, or is not one of the request's. It must pass before any other
  // use.
  void check(int64_t request, int64_t first_token, int64_t keys, int64_t block) const;

  // The blocks of query i, and those of any query.
  std::span<const int32_t> of_query(int64_t i, int64_t kv_head) const;
  std::span<const int32_t> of_any_query(int64_t kv_head) const {
    return of_query(entries_.shape[0], kv_head);
  }

  bool has(int64_t i, int64_t kv_head, int64_t block) const {
    return std::ranges::binary_search(of_query(i, kv_head), block);
  }

 private:
  void sort() const;

  Tensor entries_;
  mutable std::once_flag sorted_;
  mutable std::vector<int32_t> blocks_;  // list after list, and then each head's union
  mutable std::vector<size_t> starts_;
};

}  // namespace attncheck
