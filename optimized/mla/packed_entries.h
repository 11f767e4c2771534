// Packed MLA entries (FP8 codes, their scales, and a bf16 rotary part) on their way into shared memory.
#pragma once

#include "core/mla/mla.h"
#include "optimized/common/store_codes.h"
#include "optimized/mla/latent_block.h"

namespace attncheck::optimized {

// Entries that are aligned to 4 bytes, and at real sizes to 16.
struct PackedCache {
  Table<std::byte> entries;  // [pages,P]
  bool whole_vectors = false;
  int latent_dim = 0;
  int rope_dim = 0;
  int scales_offset = 0;
  int rope_offset = 0;

  PackedCache() = default;
  PackedCache(const Tensor& cache, const PackedEntry& layout)
      : entries(ByteRows(cache).table),
        whole_vectors((reinterpret_cast<intptr_t>(cache.data) | cache.strides[0] | cache.strides[1] |
                       layout.rope_offset()) %
                          16 ==
                      0),
        latent_dim(static_cast<int>(layout.latent_dim)),
        rope_dim(static_cast<int>(layout.rope_dim)),
        scales_offset(static_cast<int>(layout.scales_offset())),
        rope_offset(static_cast<int>(layout.rope_offset())) {}
};

// As EntryStager, for a block of two teams. The entries wait in registers, and `finish` dequantizes them.
template <class T>
class PackedStager {
  using Unit = gpu::Words<4>;
  static constexpr int kGroup = PackedEntry::kBlock;  // the codes of one scale
  // A crew is kThreadsPerRow threads, and this many share an entry.
  static constexpr int kCrews = LatentTeams::kMost * kTeamThreads / kThreadsPerRow / kLatentKeys;
  static constexpr int kGroups = kMostLatent / kGroup / kCrews;  // of a thread
  static constexpr int kRopeStep = kThreadsPerRow * kChunk;
  static_assert(kGroup == kThreadsPerRow * sizeof(Unit), "a crew takes the codes of one scale at a time");

 public:
  GPU_DEVICE explicit PackedStager(const PackedCache& cache) : cache_(cache) {}

  GPU_DEVICE void start(gpu::Shared<int64_t> offsets) {
    entry_ = offsets.load(row());
    GPU_UNROLL
    for (int i = 0; i < kGroups; ++i) {
      const bool wanted = entry_ != kNoRow && group(i) * kGroup < cache_.latent_dim;
      codes_[i] = fetch(group(i) * kGroup + part() * 2 * kChunk, wanted);
      scales_[i] = {};
      if (wanted) scales_[i] = cache_.entries.data.fetch<float>(entry_ + cache_.scales_offset + group(i) * 4);
    }
    rope_ = fetch_rope(rope_column());
  }

  GPU_DEVICE void finish(EntryTile<T> target) const {
    GPU_UNROLL
    for (int i = 0; i < kGroups; ++i) {
      if (group(i) * kGroup >= cache_.latent_dim) break;
      const int column = group(i) * kGroup + part() * 2 * kChunk;
      const int first = first_chunk(column);
      const auto codes = gpu::exchange_halves(codes_[i].get(), first != column);
      const auto wide = Fp8Widener<gpu::F16>(DType::e4m3fn)(codes);
      target.store_chunk(row(), first, converted<gpu::F16>(wide.at[0], scales_[i].get()));
      target.store_chunk(row(), first ^ kChunk, converted<gpu::F16>(wide.at[1], scales_[i].get()));
    }
    const int columns = gpu::ceil_div(cache_.rope_dim, gpu::kTile) * gpu::kTile;
    GPU_NO_UNROLL
    for (int column = rope_column(); column < columns; column += kCrews * kRopeStep) {
      const Unit numbers = column == rope_column() ? rope_.get() : fetch_rope(column).get();
      target.store_chunk(row(), cache_.latent_dim + column, converted<gpu::BF16>(numbers, 1));
    }
  }

 private:
  static GPU_DEVICE int part() { return gpu::thread_id() % kThreadsPerRow; }
  static GPU_DEVICE int row() { return gpu::thread_id() / kThreadsPerRow % kLatentKeys; }
  static GPU_DEVICE int crew() { return gpu::thread_id() / kThreadsPerRow / kLatentKeys % kCrews; }
  static GPU_DEVICE int group(int i) { return i * kCrews + crew(); }
  static GPU_DEVICE int rope_column() { return crew() * kRopeStep + part() * kChunk; }

  // Zeros, unless `wanted`.
  GPU_DEVICE gpu::Pending<Unit> fetch(int byte, bool wanted, gpu::Site site = gpu::Site::current()) const {
    if (!wanted) return {};
    if (cache_.whole_vectors) return cache_.entries.data.fetch<Unit>(entry_ + byte, site);
    Unit unit;
    GPU_UNROLL
    for (int i = 0; i < 4; ++i) unit.at[i] = cache_.entries.data.load<uint32_t>(entry_ + byte + i * 4, site);
    return gpu::Pending<Unit>(unit);
  }

  GPU_DEVICE gpu::Pending<Unit> fetch_rope(int column) const {
    return fetch(cache_.rope_offset + column * 2, entry_ != kNoRow && column < cache_.rope_dim);
  }

  template <class From>
  static GPU_DEVICE Unit converted(Unit numbers, float scale) {
    GPU_UNROLL
    for (uint32_t& word : numbers.at) {
      const auto pair = gpu::bit_cast<gpu::Vector<From, 2>>(word);
      word = gpu::pack<T>(gpu::to_float(pair.at[0]) * scale, gpu::to_float(pair.at[1]) * scale);
    }
    return numbers;
  }

  const PackedCache& cache_;
  int64_t entry_ = kNoRow;
  gpu::Pending<Unit> codes_[kGroups];
  gpu::Pending<float> scales_[kGroups];
  gpu::Pending<Unit> rope_;
};

}  // namespace attncheck::optimized
