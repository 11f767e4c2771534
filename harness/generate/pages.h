// The pages of a cache that hold a batch's keys.
#pragma once

#include <optional>
#include <vector>

#include "core/keyed_random.h"
#include "harness/generate/requests.h"

namespace attncheck {

struct PageOptions {
  int64_t page_keys = 1;        // under one entry of the table
  std::vector<int64_t> shared;  // [B]: how many of a request's first pages are those of a common prefix
  int64_t spare = 0;            // pages that no request has, and entries that none reads
  std::optional<KeyedRandom> shuffle;  // without it, the pages are in order
};

class PageTable {
 public:
  PageTable(const Requests& requests, const PageOptions& options);

  int64_t pages() const { return pages_; }  // of the cache; at least 1

  // Each of the two forms is written into a tensor of its shape, whose unused entries stay as they are.
  Shape block_table_shape() const;
  void write_block_table(const Tensor& table) const;
  Shape kv_indices_shape() const { return {std::ssize(entries_) + spare_}; }
  void write_kv_indices(const Tensor& indices) const;
  const std::vector<int64_t>& kv_indptr() const { return indptr_; }

 private:
  int64_t batch() const { return std::ssize(indptr_) - 1; }

  std::vector<int64_t> entries_;
  std::vector<int64_t> indptr_{0};
  int64_t pages_ = 0;
  int64_t spare_;
};

}  // namespace attncheck
