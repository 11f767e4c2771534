// Cuts a paged cache down to the pages that a call uses. Tables that make no sense are declined.
#pragma once

#include <vector>

#include "core/keyed_random.h"
#include "core/tensor.h"

namespace attncheck::importing {

using Integers = std::vector<int64_t>;

// Returns the tensor.
Tensor expect_rank(const Tensor& tensor, int rank);

// The entries of an index tensor with one axis.
Integers integers_of(const Tensor& tensor);

// The differences of an indptr's entries, none of which is negative.
Integers counts_of(const Tensor& indptr);

// The indptr of requests that each have `count` rows.
Tensor even_indptr(int64_t requests, int64_t count);

struct PageLists {
  int64_t page_size = 1;
  Integers lengths;  // [B]: each request's keys
  Integers pages;    // that those keys take, one request after another

  static PageLists of_csr(const Tensor& indptr, const Tensor& indices, Integers lengths, int64_t page_size);
  static PageLists of_block_table(const Tensor& table, Integers lengths, int64_t page_size);
};

// Each request's keys, from the CSR form.
Integers csr_lengths(const Tensor& indptr, const Integers& last_page_len, int64_t page_size);

// Each adds the tables of a cache that has only the pages in use, and returns those pages in their old order.
Integers add_csr_tables(const PageLists& lists, int64_t cache_pages, Tensors& inputs);
Integers add_slot_lists(const Tensor& slots, int64_t page_size, int64_t cache_pages, Tensors& inputs);

// Reads no other page.
Tensor gather_pages(const Tensor& cache, const Integers& pages);

// Along the last axis.
Tensor concatenated(const Tensor& left, const Tensor& right);

// Nearly standard normal numbers, within ±2 in FP8.
Tensor normal_tensor(DType dtype, const Shape& shape, KeyedRandom random);

}  // namespace attncheck::importing
