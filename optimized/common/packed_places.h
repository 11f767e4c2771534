// Where the parts of a packed MLA entry lie, for the kernels that write and read one.
#pragma once

#include "core/cache/packed_entry.h"
#include "optimized/common/tensors.h"

namespace attncheck::optimized {

// Offsets in bytes from the start of the cache. `row` is the entry's place in its page.
struct PackedPlaces {
  int64_t page_stride = 0;
  EntryOffsets in_page;

  PackedPlaces() = default;
  PackedPlaces(const Tensor& cache, const PackedEntry& layout)
      : page_stride(cache.strides[0]), in_page(layout.offsets_in(cache)) {}

  GPU_DEVICE int64_t codes(int64_t page, int64_t row) const {
    return page * page_stride + row * in_page.entry_stride;
  }
  GPU_DEVICE int64_t tail(int64_t page, int64_t row) const { return codes(page, row) + in_page.tail_offset; }
  GPU_DEVICE int64_t scales(int64_t page, int64_t row) const {
    return page * page_stride + in_page.scales_offset + row * in_page.scales_stride;
  }
};

}  // namespace attncheck::optimized
