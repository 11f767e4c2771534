// The store of one packed MLA entry, from the registers of the lanes that hold it.
#pragma once

#include "core/cache/entry_scaling.h"
#include "optimized/common/packed_places.h"
#include "optimized/common/store_codes.h"

namespace attncheck::optimized {

class EntryStore {
 public:
  // `cache` is u8 [pages,P,bytes].
  EntryStore(const PackedEntry& layout, const BlockScaling& rule, const Tensor& cache)
      : quantizer_(rule),
        block_lanes_(layout.block()),
        cache_(cache),
        places_(cache, layout),
        coded_(static_cast<int>(layout.coded())),
        spare_(layout.spare_bytes() > 0 ? static_cast<int>(layout.scale_bytes()) : -1) {}

  // Stores the eight numbers from `column` on, or nothing if the place's page is negative. Every lane of the
  // warp must call it, and each block of the entry must lie in order in an aligned group of lanes.
  GPU_DEVICE void operator()(Slots::Place place, int column, const float* values) const {
    const Quantizer::Scale scale = quantizer_.group_scale(block_lanes_, values);
    if (place.page < 0) return;
    const int64_t entry = places_.codes(place.page, place.offset);
    const int64_t scales = places_.scales(place.page, place.offset);
    if (column >= coded_) {
      store_tail(entry, column - coded_, values);
      if (column == coded_ && spare_ >= 0) cache_.table.data.store(scales + spare_, uint8_t{0});
      return;
    }
    quantizer_.store_codes(cache_, entry, 0, column, values, scale.divisor);
    if (block_lanes_.column() == 0) {
      const int64_t at = scales + column / block_lanes_.width() * scale_bytes_;
      quantizer_.store_scale(cache_.table.data, at, scale.stored);
    }
  }

 private:
  GPU_DEVICE void store_tail(int64_t entry, int index, const float* v) const {
    GPU_UNROLL
    for (int i = 0; i < kChunk; i += 4) {
      cache_.store(entry, places_.in_page.tail_offset + 2 * (index + i),
                   {{gpu::pack<gpu::BF16>(v[i], v[i + 1]), gpu::pack<gpu::BF16>(v[i + 2], v[i + 3])}});
    }
  }

  Quantizer quantizer_;
  LaneGroup block_lanes_;
  ByteRows cache_;
  PackedPlaces places_;
  int coded_;
  int spare_;  // the spare byte's place after the start of the entry's scales, or -1
  int64_t scale_bytes_ = quantizer_.rule.scale_bytes();
};

}  // namespace attncheck::optimized
