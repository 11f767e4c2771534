// The matrix instructions of warp_instructions.h, on the host's vectors.
#ifdef __F16C__
#include <immintrin.h>
#endif

#include <bit>
#include <cstring>

#include "emulator/device/warp_instructions.h"

namespace attncheck::emulator {
namespace {

using Sums = float __attribute__((vector_size(16)));
using Halves8 = uint16_t __attribute__((vector_size(16)));
using Halves16 = uint16_t __attribute__((vector_size(32)));
using Words8 = uint32_t __attribute__((vector_size(32)));
using Floats8 = float __attribute__((vector_size(32)));
using Longs4 = uint64_t __attribute__((vector_size(32)));
using Doubles4 = double __attribute__((vector_size(32)));

constexpr int kDepth = 16;

// Two neighbours along the depth to a word, by depth and then by row of A or column of B.
struct alignas(32) Codes {
  uint32_t pairs[kDepth / 2][16];
};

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

// kVectors times 8 rows of A or columns of B, by depth.
template <bool kBf16, int kVectors>
struct Widened {
  Floats8 at[kDepth][kVectors];

  Widened(const Codes& codes, bool flush) {
    constexpr uint16_t kExponent = kBf16 ? 0x7f80 : 0x7c00;
    for (int k = 0; k < kDepth; k += 2) {
      for (int v = 0; v < kVectors; ++v) {
        Halves16 halves;
        std::memcpy(&halves, &codes.pairs[k / 2][8 * v], sizeof halves);
        if (flush) halves = (halves & kExponent) == 0 ? halves & 0x8000 : halves;
        widen(halves, at[k][v], at[k + 1][v]);
      }
    }
  }

  static void widen(const Halves16& halves, Floats8& even, Floats8& odd) {
    if constexpr (kBf16) {
      even = __builtin_bit_cast(Floats8, __builtin_bit_cast(Words8, halves) << 16);
      odd = __builtin_bit_cast(Floats8, __builtin_bit_cast(Words8, halves) & 0xffff0000);
    } else {
#ifdef __F16C__
      const auto codes = __builtin_bit_cast(__m256i, halves);
      const Floats8 low = _mm256_cvtph_ps(_mm256_castsi256_si128(codes));
      const Floats8 high = _mm256_cvtph_ps(_mm256_extracti128_si256(codes, 1));
      even = __builtin_shufflevector(low, high, 0, 2, 4, 6, 8, 10, 12, 14);
      odd = __builtin_shufflevector(low, high, 1, 3, 5, 7, 9, 11, 13, 15);
#else
      for (int i = 0; i < 8; ++i) {
        even[i] = static_cast<float>(std::bit_cast<_Float16>(uint16_t{halves[2 * i]}));
        odd[i] = static_cast<float>(std::bit_cast<_Float16>(uint16_t{halves[2 * i + 1]}));
      }
#endif
    }
  }
};

// sums[j] is the dot products of x's line j with 8 lines of y, added up in the order of depth.
template <class X, class Y>
void multiply(const X& x, const Y& y, int y_vector, Floats8 (&sums)[16]) {
  for (int half = 0; half < 2; ++half) {
    Floats8 part[8] = {};
#pragma GCC unroll 2
    for (int k = 0; k < kDepth; ++k) {
      const auto* factors = reinterpret_cast<const float*>(&x.at[k][half]);
#pragma GCC unroll 8
      for (int j = 0; j < 8; ++j) part[j] += factors[j] * y.at[k][y_vector];
    }
#pragma GCC unroll 8
    for (int j = 0; j < 8; ++j) sums[half * 8 + j] = part[j];
  }
}

// Tensor cores truncate where they add to the accumulator, which biases long sums. So does this.
Sums add_truncating(Sums a, Sums b) {
  constexpr uint64_t kBelowFloat = (uint64_t{1} << 29U) - 1;
#ifdef __F16C__  // GCC would widen two numbers at a time
  const Doubles4 sum = _mm256_cvtps_pd(a) + _mm256_cvtps_pd(b);
#else
  const Doubles4 sum = __builtin_convertvector(a, Doubles4) + __builtin_convertvector(b, Doubles4);
#endif
  return __builtin_convertvector(__builtin_bit_cast(Doubles4, __builtin_bit_cast(Longs4, sum) & ~kBelowFloat),
                                 Sums);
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
void mma_m16n8k16(const Lanes<Fragment>& a, const Lanes<uint64_t>& b, const Lanes<Fragment>& c,
                  Lanes<Fragment>& d) {
  Codes a_codes;
  Codes b_codes;
#pragma GCC unroll 4
  for (int t = 0; t < 4; ++t) {
    for (int w = 0; w < 4; ++w) gather<4>(a, t, w, &a_codes.pairs[t + w / 2 * 4][w % 2 * 8]);
    for (int w = 0; w < 2; ++w) gather<4>(b, t, w, b_codes.pairs[t + w * 4]);
  }
  Floats8 rows[16];
  multiply(Widened<kBf16, 2>(a_codes, false), Widened<kBf16, 1>(b_codes, false), 0, rows);
  const auto add = [&](int lane, Sums product) {
    d[lane] = __builtin_bit_cast(Fragment, add_truncating(__builtin_bit_cast(Sums, c[lane]), product));
  };
  for (int g = 0; g < 8; ++g) {
    add(4 * g, __builtin_shufflevector(rows[g], rows[g + 8], 0, 1, 8, 9));
    add(4 * g + 1, __builtin_shufflevector(rows[g], rows[g + 8], 2, 3, 10, 11));
    add(4 * g + 2, __builtin_shufflevector(rows[g], rows[g + 8], 4, 5, 12, 13));
    add(4 * g + 3, __builtin_shufflevector(rows[g], rows[g + 8], 6, 7, 14, 15));
  }
}

// Of C and D, lane 16q+n holds rows 4q to 4q+3 of column n.
template <bool kBf16>
void mfma_16x16x16(const Lanes<uint64_t>& a, const Lanes<uint64_t>& b, const Lanes<Fragment>& c,
                   bool flush_subnormals, Lanes<Fragment>& d) {
  const Widened<kBf16, 2> wide_a(mfma_codes(a), flush_subnormals);
  const Widened<kBf16, 2> wide_b(mfma_codes(b), flush_subnormals);
  const auto add = [&](int lane, Sums product) {
    d[lane] = __builtin_bit_cast(Fragment, __builtin_bit_cast(Sums, c[lane]) + product);
  };
  for (int half = 0; half < 2; ++half) {
    Floats8 columns[16];
    multiply(wide_b, wide_a, half, columns);
    for (int n = 0; n < 16; ++n) {
      add(half * 32 + n, __builtin_shufflevector(columns[n], columns[n], 0, 1, 2, 3));
      add(half * 32 + 16 + n, __builtin_shufflevector(columns[n], columns[n], 4, 5, 6, 7));
    }
  }
}

template void ldmatrix_x4<false>(const Lanes<Fragment>&, Lanes<Fragment>&);
template void ldmatrix_x4<true>(const Lanes<Fragment>&, Lanes<Fragment>&);
template void mma_m16n8k16<false>(const Lanes<Fragment>&, const Lanes<uint64_t>&, const Lanes<Fragment>&,
                                  Lanes<Fragment>&);
template void mma_m16n8k16<true>(const Lanes<Fragment>&, const Lanes<uint64_t>&, const Lanes<Fragment>&,
                                 Lanes<Fragment>&);
template void mfma_16x16x16<false>(const Lanes<uint64_t>&, const Lanes<uint64_t>&, const Lanes<Fragment>&,
                                   bool, Lanes<Fragment>&);
template void mfma_16x16x16<true>(const Lanes<uint64_t>&, const Lanes<uint64_t>&, const Lanes<Fragment>&,
                                  bool, Lanes<Fragment>&);

}  // namespace attncheck::emulator
