// A plain matrix product on the matrix instruction: out = factor * a * b^T, with fp32 sums.
//
// A block makes 64 x 64 outputs, and takes 64 columns of both operands at a time through two pairs of shared
// buffers, one filling while the other is in use. Each warp owns 16 columns of the output and only the row
// tiles that exist, so that a decode step with a few rows keeps all four warps busy.
#pragma once

#include "optimized/common/stage_rows.h"
#include "optimized/gpu/launch.h"

namespace attncheck::optimized {

// One block's share, for kernels that find their rows or store their sums in their own way.
template <class T>
struct GemmTile {
  static constexpr int kSide = 64;
  static constexpr int kTiles = kSide / gpu::kTile;
  static constexpr int kThreads = kTiles * gpu::kLanes;
  static constexpr int kSharedBytes = 4 * kSide * kSide * static_cast<int>(sizeof(T));

  gpu::Accumulator sums[kTiles] = {};

  // `a` and `b` hold T or FP8, and have one width. locate_a(i) and locate_b(j) give offsets in them, for i
  // below `rows` and j below `columns`, which are at most kSide.
  template <class LocateA, class LocateB>
  GPU_DEVICE void multiply(const Rows& a, int rows, LocateA locate_a, const Rows& b, int columns,
                           LocateB locate_b) {
    const int steps = gpu::ceil_div(a.width, kSide);
    const auto fetch = [&](int step) {
      stage_rows<kThreads>(buffer(step, 0), part_of(a, step), rows, locate_a);
      stage_rows<kThreads>(buffer(step, 1), part_of(b, step), columns, locate_b);
    };
    fetch(0);
    for (int step = 0; step < steps; ++step) {
      gpu::wait_copies<0>();
      gpu::barrier();  // this step has landed, and every warp has left the one before
      if (step + 1 < steps) fetch(step + 1);
      if (first_column() < columns) accumulate(step, rows, gpu::min(kSide, a.width - step * kSide));
    }
  }

  // Calls visit(i, j, sum) for this thread's outputs.
  template <class Visit>
  GPU_DEVICE void for_each(int rows, int columns, Visit visit) const {
    GPU_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) {
      GPU_UNROLL
      for (int n = 0; n < gpu::kTileRows * gpu::kTileColumns; ++n) {
        const int r = n / gpu::kTileColumns;
        const int c = n % gpu::kTileColumns;
        const int i = tile * gpu::kTile + gpu::tile_row(r);
        const int j = first_column() + gpu::tile_column(c);
        if (i < rows && j < columns) visit(i, j, sums[tile].at[r][c]);
      }
    }
  }

 private:
  static GPU_DEVICE int first_column() { return gpu::warp_id() * gpu::kTile; }

  static GPU_DEVICE gpu::SharedMatrix<T, kSide> buffer(int step, int operand) {
    return {gpu::shared_memory<T>() + (step % 2 * 2 + operand) * kSide * kSide};
  }

  static GPU_DEVICE Rows part_of(const Rows& whole, int step) {
    const bool wide = whole.dtype == DType::f16 || whole.dtype == DType::bf16;
    Rows part = whole;
    part.data = whole.data + step * kSide * (wide ? 2 : 1);
    part.width = gpu::min(kSide, whole.width - step * kSide);
    return part;
  }

  GPU_DEVICE void accumulate(int step, int rows, int depth) {
    for (int k = 0; k < depth; k += gpu::kTile) {
      const gpu::Operand right = gpu::load_right_transposed(buffer(step, 1), first_column(), k);
      GPU_UNROLL
      for (int tile = 0; tile < kTiles; ++tile) {
        if (tile * gpu::kTile >= rows) continue;
        gpu::multiply_add<T>(sums[tile], gpu::load_left(buffer(step, 0), tile * gpu::kTile, k), right);
      }
    }
  }
};

template <class T>
struct Gemm {
  using Tile = GemmTile<T>;
  static constexpr const char* kName = "gemm";
  static constexpr int kThreads = Tile::kThreads;
  static constexpr int kSharedBytes = Tile::kSharedBytes;

  Rows a;            // [M,K]
  Rows b;            // [N,K]
  Table<float> out;  // [M,N]
  int64_t m;
  int64_t n;
  float factor;

  GPU_DEVICE void operator()() const {
    const auto across = gpu::ceil_div<int64_t>(n, Tile::kSide);
    const int64_t top = gpu::block_x() / across * Tile::kSide;
    const int64_t left = gpu::block_x() % across * Tile::kSide;
    const auto rows = static_cast<int>(gpu::min<int64_t>(Tile::kSide, m - top));
    const auto columns = static_cast<int>(gpu::min<int64_t>(Tile::kSide, n - left));
    Tile tile;
    tile.multiply(
        a, rows, [&](int i) { return a.offset(top + i, 0); }, b, columns,
        [&](int j) { return b.offset(left + j, 0); });
    tile.for_each(rows, columns, [&](int i, int j, float sum) {
      out.data.store(out.offset(top + i, left + j), factor * sum);
    });
  }
};

// `out` is fp32, with any strides.
template <class T>
void launch_gemm(const Tensor& a, const Tensor& b, const Tensor& out, float factor, void* stream) {
  constexpr int64_t kSide = GemmTile<T>::kSide;
  const Gemm<T> kernel{Rows(a), Rows(b), Table<float>(out), a.shape[0], b.shape[0], factor};
  gpu::launch(kernel, {ceil_div(kernel.m, kSide) * ceil_div(kernel.n, kSide)}, stream);
}

}  // namespace attncheck::optimized
