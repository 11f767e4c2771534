// The index cache as a kernel writes it: a page holds all of its codes, and then its scales.
#pragma once

#include "core/indexer/quantize.h"
#include "optimized/common/store_codes.h"

namespace attncheck::optimized {

struct IndexCacheWriter {
  ByteRows pages;
  Slots slots;
  int head_dim = 0;

  IndexCacheWriter() = default;
  IndexCacheWriter(const Tensor& bytes, const SlotMapping& mapping, int64_t width)
      : pages(bytes),
        slots(mapping, bytes.shape[1] / (width + IndexCache::kScaleBytes)),
        head_dim(static_cast<int>(width)) {}

  GPU_DEVICE int64_t page(Slots::Place place) const { return pages.table.offset(place.page); }
  GPU_DEVICE int64_t first_code(Slots::Place place) const { return place.offset * head_dim; }
  GPU_DEVICE void store_scale(Slots::Place place, float scale) const {
    pages.table.data.store(page(place) + slots.page_size * head_dim + place.offset * IndexCache::kScaleBytes,
                           scale);
  }
};

}  // namespace attncheck::optimized
