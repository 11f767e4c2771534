#include "harness/import/pages.h"

#include <algorithm>

#include "core/limits.h"
#include "core/text.h"
#include "harness/import/case_folder.h"

namespace attncheck::importing {
namespace {

void expect_indices(const Tensor& tensor, int rank) {
  expect_rank(tensor, rank);
  if (tensor.dtype != DType::i32 && tensor.dtype != DType::i64)
    decline("{} is {}, but must be i32 or i64", tensor.name, name_of(tensor.dtype));
}

void expect_page_size(int64_t page_size) {
  if (page_size < 1 || page_size > limits::kTokens)
    decline("the page size is {}, but must be from 1 to {}", page_size, limits::kTokens);
}

void expect_requests(const Tensor& table, int64_t requests, const Integers& lengths) {
  if (requests != std::ssize(lengths)) {
    decline("{} has {}, but the call has {}", table.name, count_of(requests, "request"),
            count_of(std::ssize(lengths), "length"));
  }
}

int64_t pages_taken(const PageLists& lists, int64_t request, int64_t listed) {
  const int64_t keys = lists.lengths[request];
  if (keys < 0 || keys > limits::kTokens || ceil_div(keys, lists.page_size) > listed) {
    decline("request {} has {} keys, but its table holds {} of {}", request, keys, count_of(listed, "page"),
            lists.page_size);
  }
  return ceil_div(keys, lists.page_size);
}

Integers distinct_pages(Integers pages, int64_t cache_pages) {
  std::ranges::sort(pages);
  pages.erase(std::unique(pages.begin(), pages.end()), pages.end());
  if (!pages.empty() && (pages.front() < 0 || pages.back() >= cache_pages)) {
    decline("the table names page {}, but the cache has {}", pages.front() < 0 ? pages.front() : pages.back(),
            count_of(cache_pages, "page"));
  }
  return pages;
}

int64_t place_of(int64_t page, const Integers& kept) {
  return std::ranges::lower_bound(kept, page) - kept.begin();
}

}  // namespace

Tensor expect_rank(const Tensor& tensor, int rank) {
  if (tensor.rank() != rank) {
    decline("{} has shape {}, but must have {}", tensor.name, to_string(tensor.shape),
            count_of(rank, "axis", "axes"));
  }
  return tensor;
}

Integers integers_of(const Tensor& tensor) {
  expect_indices(tensor, 1);
  if (tensor.numel() > limits::kRequests + 1)
    reject("{} has {} entries, and the limit is {} requests", tensor.name, tensor.numel(), limits::kRequests);
  Integers values;
  for (int64_t i = 0; i < tensor.numel(); ++i) values.push_back(tensor.integer(i));
  return values;
}

Integers counts_of(const Tensor& indptr) {
  const Integers ends = integers_of(indptr);
  if (ends.empty() || ends.front() < 0 || ends.back() > INT32_MAX || !std::ranges::is_sorted(ends))
    decline("{} must hold offsets from 0 to {} that never decrease", indptr.name, INT32_MAX);
  Integers counts;
  for (size_t i = 1; i < ends.size(); ++i) counts.push_back(ends[i] - ends[i - 1]);
  return counts;
}

Tensor even_indptr(int64_t requests, int64_t count) {
  if (requests > limits::kRequests || count > limits::kTokens || requests * count > limits::kTokens)
    reject("{} requests of {} tokens are past the limits of a case", requests, count);
  Integers ends;
  for (int64_t b = 0; b <= requests; ++b) ends.push_back(b * count);
  return Tensor::of(DType::i32, ends);
}

PageLists PageLists::of_csr(const Tensor& indptr, const Tensor& indices, Integers lengths,
                            int64_t page_size) {
  expect_page_size(page_size);
  expect_indices(indices, 1);
  const Integers counts = counts_of(indptr);
  expect_requests(indptr, std::ssize(counts), lengths);
  if (const int64_t end = indptr.integer(counts.size()); end > indices.numel())
    decline("{} ends at {}, but {} has {} entries", indptr.name, end, indices.name, indices.numel());
  PageLists lists{page_size, std::move(lengths), {}};
  for (int64_t b = 0; b < std::ssize(counts); ++b) {
    const int64_t first = indptr.integer(b);
    const int64_t taken = pages_taken(lists, b, counts[b]);
    for (int64_t i = 0; i < taken; ++i) lists.pages.push_back(indices.integer(first + i));
  }
  return lists;
}

PageLists PageLists::of_block_table(const Tensor& table, Integers lengths, int64_t page_size) {
  expect_page_size(page_size);
  expect_indices(table, 2);
  expect_requests(table, table.shape[0], lengths);
  PageLists lists{page_size, std::move(lengths), {}};
  for (int64_t b = 0; b < table.shape[0]; ++b) {
    const int64_t taken = pages_taken(lists, b, table.shape[1]);
    for (int64_t i = 0; i < taken; ++i) lists.pages.push_back(table.integer(b, i));
  }
  return lists;
}

Integers csr_lengths(const Tensor& indptr, const Integers& last_page_len, int64_t page_size) {
  expect_page_size(page_size);
  Integers lengths = counts_of(indptr);
  expect_requests(indptr, std::ssize(lengths), last_page_len);
  for (size_t b = 0; b < lengths.size(); ++b) {
    if (lengths[b] == 0) continue;
    if (last_page_len[b] < 0 || last_page_len[b] > page_size)
      decline("request {} has {} keys in its last page, which holds {}", b, last_page_len[b], page_size);
    lengths[b] = (lengths[b] - 1) * page_size + last_page_len[b];
  }
  return lengths;
}

Integers add_csr_tables(const PageLists& lists, int64_t cache_pages, Tensors& inputs) {
  Integers kept = distinct_pages(lists.pages, cache_pages);
  Integers indptr{0};
  Integers indices;
  Integers last_page_len;
  for (const int64_t keys : lists.lengths) {
    indptr.push_back(indptr.back() + ceil_div(keys, lists.page_size));
    last_page_len.push_back(keys == 0 ? 0 : (keys - 1) % lists.page_size + 1);
  }
  for (const int64_t page : lists.pages) indices.push_back(place_of(page, kept));
  inputs["kv_indptr"] = Tensor::of(DType::i32, indptr);
  inputs["kv_indices"] = Tensor::of(DType::i32, indices);
  inputs["kv_last_page_len"] = Tensor::of(DType::i32, last_page_len);
  return kept;
}

Integers add_slot_lists(const Tensor& slots, int64_t page_size, int64_t cache_pages, Tensors& inputs) {
  expect_page_size(page_size);
  expect_indices(slots, 2);
  const Tensor flat = slots.reshaped({slots.numel()});
  Integers pages;
  for (int64_t i = 0; i < flat.numel(); ++i) {
    if (flat.integer(i) >= 0) pages.push_back(flat.integer(i) / page_size);
  }
  Integers kept = distinct_pages(std::move(pages), cache_pages);
  Integers moved;
  for (int64_t i = 0; i < flat.numel(); ++i) {
    const int64_t slot = flat.integer(i);
    moved.push_back(slot < 0 ? -1 : place_of(slot / page_size, kept) * page_size + slot % page_size);
  }
  inputs["indices"] = Tensor::of(slots.dtype, moved).reshaped(slots.shape);
  return kept;
}

Tensor gather_pages(const Tensor& cache, const Integers& pages) {
  Shape shape = cache.shape;
  shape[0] = std::ssize(pages);
  Tensor kept = Tensor::zeros(cache.dtype, shape);
  for (int64_t i = 0; i < shape[0]; ++i) kept.select(0, i).copy_from(cache.select(0, pages[i]));
  return kept;
}

Tensor concatenated(const Tensor& left, const Tensor& right) {
  const int axis = left.rank() - 1;
  if (axis < 0 || left.dtype != right.dtype || left.rank() != right.rank() ||
      !std::equal(left.shape.begin(), left.shape.end() - 1, right.shape.begin())) {
    decline("the latent part is {} {}, but the rotary part is {} {}", name_of(left.dtype),
            to_string(left.shape), name_of(right.dtype), to_string(right.shape));
  }
  Shape shape = left.shape;
  shape[axis] += right.shape[axis];
  Tensor whole = Tensor::zeros(left.dtype, shape);
  whole.slice(axis, 0, left.shape[axis]).copy_from(left);
  whole.slice(axis, left.shape[axis], shape[axis]).copy_from(right);
  return whole;
}

Tensor normal_tensor(DType dtype, const Shape& shape, KeyedRandom random) {
  constexpr int64_t kRun = 4096;
  const double most = is_fp8(dtype) ? 2 : kInfinity;
  Tensor tensor = Tensor::zeros(dtype, shape);
  const Tensor flat = tensor.reshaped({tensor.numel()});
  std::vector<double> values(kRun);
  for (int64_t first = 0; first < flat.numel(); first += kRun) {
    const Tensor run = flat.slice(0, first, std::min(first + kRun, flat.numel()));
    for (int64_t i = 0; i < run.shape[0]; ++i)
      values[i] = std::clamp(random[first + i].normal(), -most, most);
    run.write_row(run.data, values.data());
  }
  return tensor;
}

}  // namespace attncheck::importing
