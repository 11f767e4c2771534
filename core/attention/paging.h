// Where a request's keys are, in each of the three forms.
#pragma once

#include "core/arguments.h"

namespace attncheck {

enum class KeyForm : uint8_t { ragged, block_table, csr };
inline const Names kKeyFormNames{"ragged", "block_table", "csr"};

struct Slot {
  int64_t page;
  int64_t offset;
};

// Ragged keys count as pages of one key, in order.
struct Paging {
  KeyForm form = KeyForm::ragged;
  int64_t batch = 0;
  int64_t pages = 0;
  int64_t page_size = 1;
  Tensor offsets;  // [B+1]: cu_seqlens_k, or kv_indptr
  Tensor table;    // block_table [B,W], or kv_indices [n]
  Tensor lengths;  // [B]: seq_lens, or kv_last_page_len

  // The form that the inputs name. A mixture is rejected.
  static KeyForm form_of(const Arguments& arguments);
  static Paging read(const Arguments& arguments, KeyForm form, int64_t batch, int64_t pages,
                     int64_t page_size);

  // These read elements; the others hold only once check_values has passed.
  void check_values(const std::string& cache_name) const;
  int64_t keys(int64_t request) const;
  int64_t page(int64_t request, int64_t index) const;
  Slot locate(int64_t request, int64_t key) const {
    return {page(request, key / page_size), key % page_size};
  }
};

}  // namespace attncheck
