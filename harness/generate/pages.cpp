#include "harness/generate/pages.h"

#include <algorithm>

#include "harness/generate/shuffle.h"

namespace attncheck {

PageTable::PageTable(const Requests& requests, const PageOptions& options) : spare_(options.spare) {
  int64_t taken = options.shared.empty() ? 0 : std::ranges::max(options.shared);
  for (size_t b = 0; b < requests.size(); ++b) {
    for (int64_t i = 0; i * options.page_keys < requests[b].keys; ++i)
      entries_.push_back(i < options.shared[b] ? i : taken++);
    indptr_.push_back(std::ssize(entries_));
  }
  pages_ = std::max<int64_t>(taken + spare_, 1);
  if (!options.shuffle) return;
  const std::vector<int64_t> moved = random_order(pages_, *options.shuffle);
  for (int64_t& page : entries_) page = moved[page];
}

Shape PageTable::block_table_shape() const {
  int64_t widest = 0;
  for (int64_t b = 0; b < batch(); ++b) widest = std::max(widest, indptr_[b + 1] - indptr_[b]);
  return {batch(), std::max<int64_t>(widest + spare_, 1)};
}

void PageTable::write_block_table(const Tensor& table) const {
  for (int64_t b = 0; b < batch(); ++b) {
    for (int64_t e = indptr_[b]; e < indptr_[b + 1]; ++e)
      table.write(table.at(b, e - indptr_[b]), static_cast<double>(entries_[e]));
  }
}

void PageTable::write_kv_indices(const Tensor& indices) const {
  for (int64_t e = 0; e < std::ssize(entries_); ++e)
    indices.write(indices.at(e), static_cast<double>(entries_[e]));
}

}  // namespace attncheck
