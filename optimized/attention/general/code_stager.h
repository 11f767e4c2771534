// Moves a tile's rows of codes into a shared matrix of 16-bit numbers, which hold every code exactly.
#pragma once

#include "optimized/attention/general/stored_cache.h"
#include "optimized/common/widen_fp4.h"

namespace attncheck::optimized {

// Eight i8 codes. With its sign flipped and under the exponent of 2^23, a code is 2^23 + 128 plus its value.
template <class T>
GPU_DEVICE gpu::Words<4> widen_i8(uint32_t low, uint32_t high) {
  const auto number = [&](int i) {
    const uint32_t byte = (i < 4 ? low : high) >> (i % 4 * 8) & 0xffU;
    return gpu::bit_cast<float>(byte ^ 0x4b000080U) - 0x1.0001p23F;
  };
  gpu::Words<4> wide;
  GPU_UNROLL
  for (int i = 0; i < 4; ++i) wide.at[i] = gpu::pack<T>(number(2 * i), number(2 * i + 1));
  return wide;
}

// It works in two steps, as RowStager does. locate(r) gives row r's offset, or kNoRow for a row of zeros.
// Zeros also follow a row's numbers, up to a multiple of 16. A row that is gathered from pieces is loaded by
// `finish`.
template <int kWidth, int kRows, int kThreads>
class CodeStager {
  static constexpr int kRowStep = kThreads / kThreadsPerRow;
  static constexpr int kPasses = kRows / kRowStep;
  static constexpr int kUnits = kWidth / kChunk / kThreadsPerRow;  // the most in a row and thread
  using Unit = gpu::Words<4>;

 public:
  template <class T, class Locate>
  GPU_DEVICE void start(gpu::SharedMatrix<T, kWidth> target, const StoredCodes& source, Locate locate) {
    if (!source.has_whole_units()) return;
    for_each_unit(source, locate, [&](int pass, int turn, int64_t row) {
      const bool valid = row != kNoRow && unit_of(turn) * kUnitBytes < source.bytes;
      const int64_t at = valid ? row + unit_of(turn) * source.unit_stride : 0;
      if constexpr (gpu::kAsyncCopies) {
        gpu::copy_async(target.chunk(row_of(pass), column_of(source, turn, 0)), source.rows.data + at, valid);
      } else if (valid) {
        pending_[pass][turn] = source.rows.data.fetch<Unit>(at);
      }
    });
  }

  // Asynchronous copies must have been awaited, and a barrier must follow.
  template <class T, class Locate>
  GPU_DEVICE void finish(gpu::SharedMatrix<T, kWidth> target, const StoredCodes& source,
                         Locate locate) const {
    if constexpr (gpu::kAsyncCopies) {
      if (source.has_whole_units() && source.chunk_bits() == 0) return;
    } else if (source.has_whole_units()) {
      for_each_unit(source, locate, [&](int pass, int turn, int64_t /*row*/) GPU_INLINE_LAMBDA {
        store_numbers(target, source, pass, turn, pending_[pass][turn].get());
      });
      return;
    }
    GPU_NO_UNROLL
    for (int i = 0; has_unit(source, i / kPasses); ++i) {
      const int pass = i % kPasses;
      const int turn = i / kPasses;
      store_numbers(target, source, pass, turn,
                    gpu::kAsyncCopies && source.has_whole_units()
                        ? target.load_chunk(row_of(pass), column_of(source, turn, 0))
                        : gather(source, locate(row_of(pass)), unit_of(turn)));
    }
  }

 private:
  static GPU_DEVICE int part() { return gpu::thread_id() % kThreadsPerRow; }
  static GPU_DEVICE int row_of(int pass) { return gpu::thread_id() / kThreadsPerRow + pass * kRowStep; }
  static GPU_DEVICE int unit_of(int turn) { return part() + turn * kThreadsPerRow; }

  static GPU_DEVICE bool has_unit(const StoredCodes& source, int turn) {
    return ((unit_of(turn) * kChunk << source.chunk_bits()) & -gpu::kTile) < source.width;
  }

  // Of the chunk that a thread stores at this step. Threads 128 bytes apart would meet in the banks, so they
  // start with different chunks of their units.
  static GPU_DEVICE int column_of(const StoredCodes& source, int turn, int step) {
    const int bits = source.chunk_bits();
    return ((unit_of(turn) << bits) + (step ^ (part() << bits) / kThreadsPerRow)) * kChunk;
  }

  template <class Locate, class Visit>
  static GPU_DEVICE void for_each_unit(const StoredCodes& source, Locate locate, Visit visit) {
    GPU_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const int64_t row = locate(row_of(pass));
      GPU_UNROLL
      for (int turn = 0; turn < kUnits; ++turn) {
        if (has_unit(source, turn)) visit(pass, turn, row);
      }
    }
  }

  template <class T>
  static GPU_DEVICE void store_numbers(gpu::SharedMatrix<T, kWidth> target, const StoredCodes& source,
                                       int pass, int turn, Unit codes) {
    const int row = row_of(pass);
    const int first = column_of(source, turn, 0);
    const DType dtype = source.rows.dtype;
    if (source.chunk_bits() == 0) {
      target.store_chunk(row, first, codes);
      return;
    }
    codes = gpu::exchange_halves(codes, part() >= kThreadsPerRow / 2);
    if (dtype == DType::u8) {
      if (turn > 0) return;  // one unit in each of eight threads is 256 numbers
      const bool odd = (first & kChunk) != 0;
      GPU_UNROLL
      for (int step = 0; step < 4; ++step) {
        const uint32_t own = codes.at[step];
        const uint32_t other = codes.at[step ^ 1];
        target.store_chunk(row, first ^ step * kChunk, widen_fp4<T>(odd ? other : own));
      }
    } else if (2 * turn < kUnits) {
      typename Fp8Widener<T>::Numbers wide;
      if (dtype == DType::i8) {
        wide = {{widen_i8<T>(codes.at[0], codes.at[1]), widen_i8<T>(codes.at[2], codes.at[3])}};
      } else {
        wide = Fp8Widener<T>(dtype)(codes);
      }
      target.store_chunk(row, first, wide.at[0]);
      target.store_chunk(row, first ^ kChunk, wide.at[1]);
    }
  }

  static GPU_DEVICE Unit gather(const StoredCodes& source, int64_t row, int unit) {
    if (row == kNoRow) return {};
    if (source.piece_bytes == 4) return gather<uint32_t>(source, row, unit);
    return source.piece_bytes == 2 ? gather<uint16_t>(source, row, unit) : gather<uint8_t>(source, row, unit);
  }

  // A row is a whole number of half units.
  template <class Piece>
  static GPU_DEVICE Unit gather(const StoredCodes& source, int64_t row, int unit) {
    constexpr int kSize = sizeof(Piece);
    Unit codes{};
    int64_t at = row + unit * source.unit_stride;
    GPU_UNROLL
    for (int byte = 0; byte < kUnitBytes; byte += kSize, at += source.piece_stride) {
      if (unit * kUnitBytes + byte / 8 * 8 < source.bytes)
        codes.at[byte / 4] |= uint32_t{source.rows.data.load<Piece>(at)} << (byte % 4 * 8);
    }
    return codes;
  }

  gpu::Pending<Unit> pending_[kPasses][kUnits];
};

}  // namespace attncheck::optimized
