// The fused store of `compress_kv`: one entry from a block's registers, into a cache of any of its formats.
#pragma once

#include "core/cache/entry_cache.h"
#include "optimized/cache/store_entry.h"
#include "optimized/gpu/block.h"
#include "optimized/indexer/index_cache.h"

namespace attncheck::optimized {

class EntryWriter {
 public:
  EntryWriter() = default;  // it stores nothing
  EntryWriter(const EntryCache& cache, const SlotMapping& mapping)
      : slots_(mapping, cache.page_size), head_dim_(static_cast<int>(cache.head_dim)) {
    if (const auto* entry = std::get_if<PackedEntry>(&cache.layout)) {
      kind_ = Kind::packed;
      packed_ = EntryStore(*entry, cache.rule, cache.tensor);
    } else if (const auto* keys = std::get_if<IndexCache>(&cache.layout)) {
      kind_ = keys->form == IndexForm::mxfp4 ? Kind::mxfp4_key : Kind::fp8_key;
      keys_ = IndexCacheWriter(*keys, mapping);
      quantizer_ = Quantizer(cache.rule);
    } else {
      plain_ = Rows(cache.tensor);
    }
  }

  // Thread i has the eight numbers from 8 i on, or zeros past the entry's end. The whole block must call it.
  template <int kThreads>
  GPU_DEVICE void store(int token, const float* numbers, gpu::Shared<float> scratch) const {
    const Slots::Place place = slots_(token);
    if (place.page < 0) return;
    const int column = gpu::thread_id() * kChunk;
    float y[kChunk];
    GPU_UNROLL
    for (int i = 0; i < kChunk; ++i)
      y[i] = widen(static_cast<uint16_t>(gpu::pack<gpu::BF16>(numbers[i], 0)), DType::bf16);
    if (kind_ == Kind::fp8_key) {
      store_key(place, column, y, gpu::reduce_block<kThreads>(chunk_amax(y), gpu::Max{}, scratch),
                column == 0);
      return;
    }
    if (gpu::warp_id() * gpu::kLanes * kChunk >= head_dim_) return;
    if (kind_ == Kind::mxfp4_key) {
      const float amax = gpu::reduce_lanes<1, kMxfp4Block / kChunk>(chunk_amax(y), gpu::Max{});
      store_key(place, column, y, amax, column % kMxfp4Block == 0);
    } else if (kind_ == Kind::packed) {
      packed_(place, column, y);  // 512 numbers fill whole warps
    } else if (column < head_dim_) {
      plain_.store<kChunk>(plain_.offset(place.page, place.offset), column, y);
    }
  }

 private:
  enum class Kind : uint8_t { plain, packed, fp8_key, mxfp4_key };

  GPU_DEVICE void store_key(Slots::Place place, int column, const float* y, float amax,
                            bool starts_block) const {
    if (column >= head_dim_) return;
    const float scale = quantizer_.scale(amax);
    keys_.store_codes(place, column, quantizer_.codes(y, scale));
    if (starts_block) keys_.store_scale(place, scale, column / static_cast<int>(kMxfp4Block));
  }

  static EntryStore unused_store() {
    constexpr PackedEntry kAny{PackedEntry::kV4Numbers, 0, CacheFormat::v41};
    return {kAny, scaling_of(kAny.format),
            Tensor{DType::u8, {0, 1, kAny.bytes()}, {0, 0, 1}, nullptr, {}, {}}};
  }

  Slots slots_;
  int head_dim_ = 0;
  Kind kind_ = Kind::plain;
  Rows plain_;
  EntryStore packed_ = unused_store();
  IndexCacheWriter keys_;
  Quantizer quantizer_{BlockScaling{}};
};

}  // namespace attncheck::optimized
