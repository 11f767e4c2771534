// Moves rows from global memory into a shared matrix of 16-bit numbers, widening FP8 on the way.
#pragma once

#include "optimized/common/widen_fp8.h"
#include "optimized/gpu/tiles.h"

namespace attncheck::optimized {

inline constexpr int64_t kNoRow = -1;
inline constexpr int kThreadsPerRow = 8;  // so that 128 neighbouring bytes move at a time
inline constexpr int kFilledColumns = 128;

GPU_DEVICE bool is_16_bit(const Rows& rows) { return rows.dtype == DType::f16 || rows.dtype == DType::bf16; }

// Sixteen codes from `column` on, with zeros past the row's end.
GPU_DEVICE gpu::Words<4> load_codes(const Rows& source, int64_t row, int column) {
  if (row == kNoRow || column >= source.width) return {};
  if (source.whole_vectors) return source.data.load<gpu::Words<4>>(row + column);
  gpu::Vector<gpu::Words<2>, 2> codes{};
  codes.at[0] = source.data.load<gpu::Words<2>>(row + column);
  if (column + kChunk < source.width) codes.at[1] = source.data.load<gpu::Words<2>>(row + column + kChunk);
  return gpu::bit_cast<gpu::Words<4>>(codes);
}

// Sixteen codes fill two chunks. Threads 128 bytes apart would meet in the banks, so one starts with its
// second.
GPU_DEVICE int first_chunk(int column) { return column + (column >> 3 & kChunk); }

template <class T, int kWidth>
GPU_DEVICE void store_widened(gpu::SharedMatrix<T, kWidth> target, int row, int column, gpu::Words<4> codes,
                              DType dtype, gpu::Site site = gpu::Site::current()) {
  const int first = first_chunk(column);
  const auto wide = Fp8Widener<T>(dtype)(gpu::exchange_halves(codes, first != column));
  target.store_chunk(row, first, wide.at[0], site);
  target.store_chunk(row, first ^ kChunk, wide.at[1], site);
}

// For main loops: fills kRows rows in two steps, so that arithmetic can run between them. Columns from
// source.width to the next multiple of 64, or to kFilledColumns, get zeros, as do the rows that locate(r)
// gives kNoRow for.
//
// With gpu::kAsyncCopies, `start` writes to the target, which must be free by then, and FP8 codes land where
// their thread will widen them. Without, the rows wait in this object's registers and only `finish` writes.
template <class T, int kWidth, int kRows, int kThreads>
class RowStager {
  static constexpr int kTeams = kThreads / kThreadsPerRow;
  static constexpr int kRowStep = gpu::min(kTeams, kRows);
  static constexpr int kTeamsPerRow = kTeams / kRowStep;
  static constexpr int kPasses = kRows / kRowStep;
  static constexpr int kUnits = gpu::ceil_div(kWidth, 64 * kTeamsPerRow);  // of 16 bytes, in a row and thread
  static constexpr int kFp8Units = gpu::ceil_div(kUnits, 2);
  static_assert(kRowStep * gpu::SharedMatrix<T, kWidth>::kPiece % 64 == 0 && kRows % kRowStep == 0 &&
                kTeams % kRowStep == 0);
  using Matrix = gpu::SharedMatrix<T, kWidth>;
  using Unit = gpu::Words<4>;

 public:
  // Commits one group of copies.
  template <class Locate>
  GPU_DEVICE void start(Matrix target, const Rows& source, Locate locate) {
    int64_t rows[kPasses];
    GPU_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) rows[pass] = locate(row_of(pass));
    if (!source.whole_vectors) {
      load_unaligned(target, source, rows);
    } else if constexpr (gpu::kAsyncCopies) {
      start_copies(target, source, rows);
    } else {
      start_loads(source, rows);
    }
    gpu::commit_copies();
  }

  // Waits for the rows, of which kLaterGroups groups of copies were committed after. A barrier must follow.
  template <int kLaterGroups = 0>
  GPU_DEVICE void finish(Matrix target, const Rows& source) const {
    gpu::wait_copies<kLaterGroups>();  // the rows have landed
    if (!is_16_bit(source)) {
      for_each<kFp8Units, 2 * kChunk>(source, [&](int pass, int unit, int column) {
        const Unit codes = gpu::kAsyncCopies ? landing(target, pass, column).template load<Unit>(0)
                                             : pending_[pass][unit].get();
        store_widened(rows_of(target, pass), row_of(0), column, codes, source.dtype);
      });
    } else if constexpr (!gpu::kAsyncCopies) {
      for_each<kUnits, kChunk>(source, [&](int pass, int unit, int column) {
        rows_of(target, pass).store_chunk(row_of(0), column, pending_[pass][unit].get());
      });
    }
  }

 private:
  static GPU_DEVICE int team() { return gpu::thread_id() / kThreadsPerRow; }
  static GPU_DEVICE int row_of(int pass) { return team() % kRowStep + pass * kRowStep; }
  static GPU_DEVICE Matrix rows_of(Matrix target, int pass) { return target.from(pass * kRowStep, 0); }

  static GPU_DEVICE gpu::Shared<T> landing(Matrix target, int pass, int column) {
    return rows_of(target, pass).chunk(row_of(0), first_chunk(column));
  }

  // Calls visit(pass, unit, column) for this thread's units, of kColumns numbers each.
  template <int kCount, int kColumns, class Visit>
  static GPU_DEVICE void for_each(const Rows& source, Visit visit) {
    constexpr int kSegment = kThreadsPerRow * kColumns;
    GPU_UNROLL
    for (int unit = 0; unit < kCount; ++unit) {
      const int segment = (unit * kTeamsPerRow + team() / kRowStep % kTeamsPerRow) * kSegment;
      const int column = segment + gpu::thread_id() % kThreadsPerRow * kColumns;
      if ((segment >= kFilledColumns && segment >= source.width) ||
          (kWidth % kSegment != 0 && column >= kWidth))
        continue;
      GPU_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) visit(pass, unit, column);
    }
  }

  static GPU_DEVICE void start_copies(Matrix target, const Rows& source, const int64_t (&rows)[kPasses]) {
    const auto copy = [&](gpu::Shared<T> to, int64_t row, int column, int size) {
      const auto from = source.data + (row & ~15) + column * size;  // aligned even for kNoRow
      gpu::copy_async(to, from, row != kNoRow && column < source.width);
    };
    if (is_16_bit(source)) {
      for_each<kUnits, kChunk>(source, [&](int pass, int /*unit*/, int column) {
        copy(rows_of(target, pass).chunk(row_of(0), column), rows[pass], column, 2);
      });
    } else {
      for_each<kFp8Units, 2 * kChunk>(source, [&](int pass, int /*unit*/, int column) {
        copy(landing(target, pass, column), rows[pass], column, 1);
      });
    }
  }

  // One path for all types: with two, clang would make each wait for the loads that the other might have
  // made.
  GPU_DEVICE void start_loads(const Rows& source, const int64_t (&rows)[kPasses]) {
    const int bytes = is_16_bit(source) ? 2 * source.width : source.width;
    for_each<kUnits, kChunk>(source, [&](int pass, int unit, int column) {
      pending_[pass][unit] = {};
      if (rows[pass] != kNoRow && 2 * column < bytes)
        pending_[pass][unit] = source.data.fetch<Unit>(rows[pass] + 2 * column);
    });
  }

  // Only FP8 rows can be unaligned. They overlap nothing.
  GPU_DEVICE void load_unaligned(Matrix target, const Rows& source, const int64_t (&rows)[kPasses]) {
    for_each<kFp8Units, 2 * kChunk>(source, [&](int pass, int unit, int column) {
      const Unit codes = load_codes(source, rows[pass], column);
      if constexpr (gpu::kAsyncCopies) {
        landing(target, pass, column).store(0, codes);
      } else {
        pending_[pass][unit] = gpu::Pending<Unit>(codes);
      }
    });
    if constexpr (!gpu::kAsyncCopies) gpu::wait_copies<0>();
  }

  gpu::Pending<Unit> pending_[kPasses][kUnits];
};

// Zeros are written up to multiples of these, which are multiples of 16.
struct Padding {
  int rows = gpu::kTile;
  int columns = gpu::kTile;
};

// Outside main loops: fills whole tiles that cover the first `count` rows and source.width columns, with
// zeros wherever there is nothing to load. locate(r) gives row r's offset in `source`, or kNoRow. The copies
// are committed as one group. They start at `first_column` of the target, a multiple of 16.
template <int kThreads, class T, int kWidth, class Locate>
GPU_DEVICE void stage_rows(gpu::SharedMatrix<T, kWidth> target, const Rows& source, int count, Locate locate,
                           int first_column = 0, Padding padding = {}) {
  const int rows = gpu::ceil_div(count, padding.rows) * padding.rows;
  const int columns = gpu::ceil_div(source.width, padding.columns) * padding.columns;
  const int part = gpu::thread_id() % kThreadsPerRow;
  GPU_NO_UNROLL
  for (int r = gpu::thread_id() / kThreadsPerRow; r < rows; r += kThreads / kThreadsPerRow) {
    const int64_t row = r < count ? locate(r) : kNoRow;
    if (is_16_bit(source)) {
      GPU_NO_UNROLL
      for (int column = part * kChunk; column < columns; column += kThreadsPerRow * kChunk) {
        const bool valid = row != kNoRow && column < source.width;
        const auto from = source.data + (valid ? row + column * 2 : 0);
        if constexpr (gpu::kAsyncCopies) {
          gpu::copy_async(target.chunk(r, first_column + column), from, valid);
        } else {
          gpu::Words<4> numbers{};
          if (valid) numbers = from.template load<gpu::Words<4>>(0);
          target.store_chunk(r, first_column + column, numbers);
        }
      }
    } else {
      GPU_NO_UNROLL
      for (int column = part * 2 * kChunk; column < columns; column += kThreadsPerRow * 2 * kChunk)
        store_widened(target, r, first_column + column, load_codes(source, row, column), source.dtype);
    }
  }
  gpu::commit_copies();
}

}  // namespace attncheck::optimized
