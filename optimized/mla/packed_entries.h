// Packed MLA entries (codes, their scales, and a bf16 tail) on their way into shared memory.
//
// 32 lanes take an entry, 16 codes each, so one request reads all its codes and no lane needs two scales.
#pragma once

#include "core/mla/mla.h"
#include "optimized/common/divisor.h"
#include "optimized/common/packed_places.h"
#include "optimized/common/store_codes.h"
#include "optimized/common/widen_fp4.h"
#include "optimized/mla/latent_block.h"

namespace attncheck::optimized {

// Entries that are aligned to 4 bytes, and at real sizes to 16.
struct PackedCache {
  gpu::Global<std::byte> data;
  PackedPlaces places;
  Divisor by_page_size;
  bool present = false;
  bool whole_vectors = false;
  bool has_fp4_codes = false;
  DType scale_type = DType::f32;
  int block_shift = 0;  // log2 of the codes that share a scale
  int coded = 0;
  int tail = 0;

  PackedCache() = default;
  PackedCache(const Tensor& cache, const PackedEntry& layout)
      : data(ByteRows(cache).table.data),
        places(cache, layout),
        by_page_size(cache.shape[1]),
        present(true),
        whole_vectors((reinterpret_cast<intptr_t>(cache.data) | places.page_stride |
                       places.in_page.entry_stride | places.in_page.tail_offset |
                       cache.shape[1] * layout.bytes()) %
                          16 ==
                      0),
        has_fp4_codes(layout.code_type() == DType::u8),
        scale_type(layout.scale_type()),
        block_shift(std::countr_zero(static_cast<uint64_t>(layout.block()))),
        coded(static_cast<int>(layout.coded())),
        tail(static_cast<int>(layout.tail())) {}

  // Of the 16 bytes that hold the codes from `column` on.
  GPU_DEVICE int64_t codes_at(int slot, int column) const {
    return places.codes(by_page_size.quotient(slot), by_page_size.remainder(slot)) +
           (has_fp4_codes ? column / 32 * 16 : column);
  }
  GPU_DEVICE int64_t tail_at(int slot, int column) const {
    return places.tail(by_page_size.quotient(slot), by_page_size.remainder(slot)) + column * 2;
  }
  // Of the four bytes that hold the column's scale.
  GPU_DEVICE int64_t scale_word_at(int slot, int column) const {
    const int block = column >> block_shift;
    return places.scales(by_page_size.quotient(slot), by_page_size.remainder(slot)) +
           (scale_type == DType::f32 ? block * 4 : block & ~3);
  }

  GPU_DEVICE float scale_in(uint32_t word, int column) const {
    if (scale_type == DType::f32) return gpu::bit_cast<float>(word);
    const uint32_t code = word >> ((column >> block_shift & 3) * 8) & 0xffU;
    return scale_type == DType::u8 ? widen_e8m0(code) : Fp8Decoder(DType::e4m3fn)(code);
  }

  // Sixteen bytes. Unaligned ones overlap nothing.
  GPU_DEVICE gpu::Pending<gpu::Words<4>> fetch(int64_t at, gpu::Site site = gpu::Site::current()) const {
    if (whole_vectors) return data.fetch<gpu::Words<4>>(at, site);
    gpu::Words<4> unit;
    GPU_UNROLL
    for (int i = 0; i < 4; ++i) unit.at[i] = data.load<uint32_t>(at + i * 4, site);
    return gpu::Pending<gpu::Words<4>>(unit);
  }
};

inline constexpr int kEntryLanes = kMostLatent / (2 * kChunk);

// A lane's 16 codes of one entry and their scale, under way. Both are zeros for a negative slot.
class PendingCodes {
 public:
  GPU_DEVICE void start(const PackedCache& cache, gpu::Shared<int64_t> slots, int row, int column) {
    const auto slot = static_cast<int>(slots.load(row));
    if (slot < 0 || column >= cache.coded) return;
    codes_ = cache.fetch(cache.codes_at(slot, column));
    scale_ = cache.data.fetch<uint32_t>(cache.scale_word_at(slot, column));
  }

  GPU_DEVICE gpu::Words<4> codes() const { return codes_.get(); }
  GPU_DEVICE uint32_t scale_word() const { return scale_.get(); }

 private:
  gpu::Pending<gpu::Words<4>> codes_;
  gpu::Pending<uint32_t> scale_;
};

// The same for a warp of 64 lanes, which has two entries. While one half loads its entry's codes, the other
// loads their scales: as one request, they touch the sector that they share only once.
class PendingCodePair {
 public:
  GPU_DEVICE void start(const PackedCache& cache, gpu::Shared<int64_t> slots, int row, int column) {
    GPU_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto slot = static_cast<int>(slots.load((row & ~1) + half));
      if (slot < 0 || column >= cache.coded) continue;
      const bool is_own = half == (row & 1);
      const int64_t scale_at = cache.scale_word_at(slot, column);
      if (is_own || cache.whole_vectors) {
        units_[half] = cache.fetch(is_own ? cache.codes_at(slot, column) : scale_at & ~15);
        if (!is_own) word_ = static_cast<int>(scale_at & 15) / 4;
      } else {
        units_[half] = gpu::Pending(gpu::Words<4>{{cache.data.load<uint32_t>(scale_at)}});
      }
    }
  }

  GPU_DEVICE gpu::Words<4> codes() const { return unit(is_upper()); }

  // Every lane must take part.
  GPU_DEVICE uint32_t scale_word() const {
    const gpu::Words<4> words = gpu::exchange_halves(unit(!is_upper()), word_ >= 2);
    const uint32_t even = words.at[0];
    const uint32_t odd = words.at[1];
    return gpu::shuffle(word_ % 2 == 0 ? even : odd, gpu::lane_id() ^ kEntryLanes);
  }

 private:
  static GPU_DEVICE bool is_upper() { return gpu::lane_id() >= kEntryLanes; }

  GPU_DEVICE gpu::Words<4> unit(bool second) const {
    gpu::Words<4> words = units_[0].get();
    const gpu::Words<4> others = units_[1].get();
    GPU_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (second) words.at[i] = others.at[i];
    }
    return words;
  }

  gpu::Pending<gpu::Words<4>> units_[2];
  int word_ = 0;  // where the other half's scale is in its unit
};

// As EntryStager, for a block of two teams, but on slots in place of offsets. The entries wait in registers,
// and `finish` dequantizes them.
template <class T>
class PackedStager {
  using Unit = gpu::Words<4>;
  static constexpr int kThreads = LatentTeams::kMost * kTeamThreads;
  static constexpr int kRowStep = kThreads / kEntryLanes;
  static constexpr int kPasses = kLatentKeys / kRowStep;
  static constexpr int kTailStep = kThreads / kLatentKeys * kChunk;

 public:
  GPU_DEVICE explicit PackedStager(const PackedCache& cache) : cache_(cache) {}

  GPU_DEVICE void start(gpu::Shared<int64_t> slots) {
    GPU_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) codes_[pass].start(cache_, slots, row(pass), column());
    tail_slot_ = static_cast<int>(slots.load(tail_row()));
    tail_ = fetch_tail(tail_column());
  }

  GPU_DEVICE void finish(EntryTile<T> target) const {
    const int first = first_chunk(column());
    GPU_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const float scale = cache_.scale_in(codes_[pass].scale_word(), column());
      const auto wide = widened(codes_[pass].codes(), first != column());
      if (column() >= cache_.coded) continue;
      target.store_chunk(row(pass), first, converted<gpu::F16>(wide.at[0], scale));
      target.store_chunk(row(pass), first ^ kChunk, converted<gpu::F16>(wide.at[1], scale));
    }
    const int columns = gpu::ceil_div(cache_.tail, gpu::kTile) * gpu::kTile;
    GPU_NO_UNROLL
    for (int at = tail_column(); at < columns; at += kTailStep) {
      const Unit numbers = at == tail_column() ? tail_.get() : fetch_tail(at).get();
      target.store_chunk(tail_row(), cache_.coded + at, converted<gpu::BF16>(numbers, 1));
    }
  }

 private:
  static GPU_DEVICE int row(int pass) { return gpu::thread_id() / kEntryLanes + pass * kRowStep; }
  static GPU_DEVICE int column() { return gpu::thread_id() % kEntryLanes * 2 * kChunk; }
  static GPU_DEVICE int tail_row() { return gpu::thread_id() / kThreadsPerRow % kLatentKeys; }
  static GPU_DEVICE int tail_column() {
    const int turn = gpu::thread_id() / kThreadsPerRow / kLatentKeys;
    return (turn * kThreadsPerRow + gpu::thread_id() % kThreadsPerRow) * kChunk;
  }

  GPU_DEVICE gpu::Pending<Unit> fetch_tail(int at) const {
    if (tail_slot_ < 0 || at >= cache_.tail) return {};
    return cache_.fetch(cache_.tail_at(tail_slot_, at));
  }

  // This lane's codes as two chunks of fp16. Two lanes load the same 16 bytes of e2m1, and each takes half.
  GPU_DEVICE gpu::Vector<Unit, 2> widened(Unit codes, bool second_first) const {
    if (!cache_.has_fp4_codes)
      return Fp8Widener<gpu::F16>(DType::e4m3fn)(gpu::exchange_halves(codes, second_first));
    const Unit own = gpu::exchange_halves(codes, gpu::thread_id() % 2 != 0);
    const uint32_t low = own.at[0];
    const uint32_t high = own.at[1];
    return {{widen_fp4<gpu::F16>(second_first ? high : low), widen_fp4<gpu::F16>(second_first ? low : high)}};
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
  std::conditional_t<gpu::kLanes == kEntryLanes, PendingCodes, PendingCodePair> codes_[kPasses];
  int tail_slot_ = -1;
  gpu::Pending<Unit> tail_;
};

}  // namespace attncheck::optimized
