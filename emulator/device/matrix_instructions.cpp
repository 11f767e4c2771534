// The matrix instructions of warp_instructions.h: which lane holds which element.
#include <cstring>

#include "emulator/device/matrix_unit.h"
#include "emulator/device/warp_instructions.h"

namespace attncheck::emulator {
namespace {

using Halves8 = uint16_t __attribute__((vector_size(16)));
using Words8 = uint32_t __attribute__((vector_size(32)));

// Riffles the first half of a square into the second, once for each bit of an index.
template <class Row, int kSize>
[[gnu::always_inline]] inline void transpose(Row (&rows)[kSize]) {
#pragma GCC unroll 3
  for (int bit = 1; bit < kSize; bit *= 2) {
    Row mixed[kSize];
#pragma GCC unroll 4
    for (int i = 0; i < kSize / 2; ++i) {
      const Row x = rows[i];
      const Row y = rows[kSize / 2 + i];
      if constexpr (kSize == 4) {
        mixed[2 * i] = __builtin_shufflevector(x, y, 0, 4, 1, 5);
        mixed[2 * i + 1] = __builtin_shufflevector(x, y, 2, 6, 3, 7);
      } else {
        mixed[2 * i] = __builtin_shufflevector(x, y, 0, 8, 1, 9, 2, 10, 3, 11);
        mixed[2 * i + 1] = __builtin_shufflevector(x, y, 4, 12, 5, 13, 6, 14, 7, 15);
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < kSize; ++i) rows[i] = mixed[i];
  }
}

Floats8 joined(Fragment low, Fragment high) {
  return __builtin_bit_cast(Floats8, __builtin_shufflevector(low, high, 0, 1, 2, 3, 4, 5, 6, 7));
}

void split(Floats8 sums, Fragment& low, Fragment& high) {
  const auto words = __builtin_bit_cast(Words8, sums);
  low = __builtin_shufflevector(words, words, 0, 1, 2, 3);
  high = __builtin_shufflevector(words, words, 4, 5, 6, 7);
}

// Copies the w-th register of eight lanes that are kStep apart.
template <int kStep, class Registers>
[[gnu::always_inline]] inline void gather(const Lanes<Registers>& lanes, int first, int w, uint32_t* words) {
#pragma GCC unroll 8
  for (int i = 0; i < 8; ++i)
    std::memcpy(&words[i], reinterpret_cast<const std::byte*>(&lanes[first + i * kStep]) + 4 * w, 4);
}

// Lane 16q+n holds pairs 2q and 2q+1 of row n of A, or of column n of B.
Codes mfma_codes(const Lanes<uint64_t>& lanes) {
  Codes codes;
#pragma GCC unroll 8
  for (size_t first = 0; first < kMostLanes; first += 8) {
    Words8 low;
    Words8 high;
    std::memcpy(&low, &lanes[first], sizeof low);
    std::memcpy(&high, &lanes[first + 4], sizeof high);
    const Words8 even = __builtin_shufflevector(low, high, 0, 2, 4, 6, 8, 10, 12, 14);
    const Words8 odd = __builtin_shufflevector(low, high, 1, 3, 5, 7, 9, 11, 13, 15);
    std::memcpy(&codes.pairs[first / 16 * 2][first % 16], &even, sizeof even);
    std::memcpy(&codes.pairs[first / 16 * 2 + 1][first % 16], &odd, sizeof odd);
  }
  return codes;
}

}  // namespace

// Lanes 8m to 8m+7 name the rows of matrix m. Of each matrix, a lane gets two neighbours in row lane/4.
template <bool kTransposed>
void ldmatrix_x4(const Lanes<Fragment>& rows, Lanes<Fragment>& results) {
  Halves8 matrices[4][8];
  std::memcpy(matrices, rows.data(), sizeof matrices);
  if constexpr (kTransposed) {
    for (auto& matrix : matrices) transpose(matrix);
  }
  for (int row = 0; row < 8; ++row) {
    Fragment words[4];
    for (int m = 0; m < 4; ++m) words[m] = __builtin_bit_cast(Fragment, matrices[m][row]);
    transpose(words);
    for (int i = 0; i < 4; ++i) results[row * 4 + i] = words[i];
  }
}

// Lane 4g+t holds pairs t and t+4 of rows g and g+8 of A, and of column g of B. Of C and D, it holds columns
// 2t and 2t+1 of rows g and g+8.
template <bool kBf16>
void mma_m16n8k16(MatrixUnit unit, const Lanes<Fragment>& a, const Lanes<uint64_t>& b,
                  const Lanes<Fragment>& c, Lanes<Fragment>& d) {
  Codes a_codes;
  Codes b_codes;
#pragma GCC unroll 4
  for (int t = 0; t < 4; ++t) {
    for (int w = 0; w < 4; ++w) gather<4>(a, t, w, &a_codes.pairs[t + w / 2 * 4][w % 2 * 8]);
    for (int w = 0; w < 2; ++w) gather<4>(b, t, w, b_codes.pairs[t + w * 4]);
  }
  SumTile sums;
  auto& rows = sums[0];
  for (int g = 0; g < 8; ++g) {
    const Floats8 left = joined(c[4 * g], c[4 * g + 1]);
    const Floats8 right = joined(c[4 * g + 2], c[4 * g + 3]);
    rows[g] = __builtin_shufflevector(left, right, 0, 1, 4, 5, 8, 9, 12, 13);
    rows[g + 8] = __builtin_shufflevector(left, right, 2, 3, 6, 7, 10, 11, 14, 15);
  }
  multiply_add(unit, kBf16, a_codes, b_codes, 1, sums);
  for (int g = 0; g < 8; ++g) {
    split(__builtin_shufflevector(rows[g], rows[g + 8], 0, 1, 8, 9, 2, 3, 10, 11), d[4 * g], d[4 * g + 1]);
    split(__builtin_shufflevector(rows[g], rows[g + 8], 4, 5, 12, 13, 6, 7, 14, 15), d[4 * g + 2],
          d[4 * g + 3]);
  }
}

// Of C and D, lane 16q+n holds rows 4q to 4q+3 of column n.
template <bool kBf16>
void mfma_16x16x16(MatrixUnit unit, const Lanes<uint64_t>& a, const Lanes<uint64_t>& b,
                   const Lanes<Fragment>& c, Lanes<Fragment>& d) {
  SumTile columns;
  for (int half = 0; half < 2; ++half) {
    for (int n = 0; n < 16; ++n) columns[half][n] = joined(c[half * 32 + n], c[half * 32 + 16 + n]);
  }
  multiply_add(unit, kBf16, mfma_codes(b), mfma_codes(a), 2, columns);
  for (int half = 0; half < 2; ++half) {
    for (int n = 0; n < 16; ++n) split(columns[half][n], d[half * 32 + n], d[half * 32 + 16 + n]);
  }
}

template void ldmatrix_x4<false>(const Lanes<Fragment>&, Lanes<Fragment>&);
template void ldmatrix_x4<true>(const Lanes<Fragment>&, Lanes<Fragment>&);
template void mma_m16n8k16<false>(MatrixUnit, const Lanes<Fragment>&, const Lanes<uint64_t>&,
                                  const Lanes<Fragment>&, Lanes<Fragment>&);
template void mma_m16n8k16<true>(MatrixUnit, const Lanes<Fragment>&, const Lanes<uint64_t>&,
                                 const Lanes<Fragment>&, Lanes<Fragment>&);
template void mfma_16x16x16<false>(MatrixUnit, const Lanes<uint64_t>&, const Lanes<uint64_t>&,
                                   const Lanes<Fragment>&, Lanes<Fragment>&);
template void mfma_16x16x16<true>(MatrixUnit, const Lanes<uint64_t>&, const Lanes<uint64_t>&,
                                  const Lanes<Fragment>&, Lanes<Fragment>&);

}  // namespace attncheck::emulator
