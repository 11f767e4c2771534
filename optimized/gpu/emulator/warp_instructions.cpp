// Instructions that involve a whole warp. Each lane puts its operands aside, where the instruction wants
// them.
#ifdef __F16C__
#include <immintrin.h>
#endif

#include <bit>
#include <cstring>

#include "optimized/gpu/emulator/counters.h"
#include "optimized/gpu/emulator/scheduler.h"

namespace attncheck::gpu::emulator {
namespace {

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

struct Operands {
  uint32_t values[kMostLanes];
  int source_lanes[kMostLanes];
  Halves8 rows[4][8];
  Codes a;
  Codes b;
  Sums c[kMostLanes];
};

Operands operands;

template <class Vector>
void give(int lane, Vector result) {
  static_assert(sizeof result == sizeof(SwitchValue));
  std::memcpy(&scheduler.results[lane], &result, sizeof result);
}

void run_shuffle() {
  for (int lane = 0; lane <= scheduler.last_lane; ++lane)
    give(lane, Fragment{operands.values[operands.source_lanes[lane]]});
}

void run_uniform() {
  for (int lane = 0; lane <= scheduler.last_lane; ++lane) {
    if (operands.values[lane] != operands.values[0])
      fail("divergent warp: its lanes differ in a value that is declared uniform", scheduler.warp_stop.site);
    give(lane, Fragment{operands.values[0]});
  }
}

void run_ballot() {
  uint64_t votes = 0;
  for (int lane = 0; lane <= scheduler.last_lane; ++lane) votes |= uint64_t{operands.values[lane]} << lane;
  for (int lane = 0; lane <= scheduler.last_lane; ++lane) give(lane, std::array<uint64_t, 2>{votes});
}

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

// Lanes 8m to 8m+7 name the rows of matrix m. Of each matrix, a lane gets two neighbours in row lane/4.
template <bool kTransposed>
void run_ldmatrix() {
  if constexpr (kTransposed) {
    for (auto& matrix : operands.rows) transpose(matrix);
  }
  for (int row = 0; row < 8; ++row) {
    Fragment words[4];
    for (int m = 0; m < 4; ++m) words[m] = __builtin_bit_cast(Fragment, operands.rows[m][row]);
    transpose(words);
    for (int i = 0; i < 4; ++i) give(row * 4 + i, words[i]);
  }
}

// kVectors times 8 rows of A or columns of B, by depth.
template <bool kBf16, int kVectors>
struct Widened {
  Floats8 at[kDepth][kVectors];

  explicit Widened(const Codes& codes) {
    constexpr uint16_t kExponent = kBf16 ? 0x7f80 : 0x7c00;
    const bool flush = settings.flush_subnormals;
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

// Lane 4g+t holds columns 2t and 2t+1 of rows g and g+8.
template <bool kBf16>
void run_mma() {
  Floats8 rows[16];
  multiply(Widened<kBf16, 2>(operands.a), Widened<kBf16, 1>(operands.b), 0, rows);
  const auto add = [](int lane, Sums product) { give(lane, add_truncating(operands.c[lane], product)); };
  for (int g = 0; g < 8; ++g) {
    add(4 * g, __builtin_shufflevector(rows[g], rows[g + 8], 0, 1, 8, 9));
    add(4 * g + 1, __builtin_shufflevector(rows[g], rows[g + 8], 2, 3, 10, 11));
    add(4 * g + 2, __builtin_shufflevector(rows[g], rows[g + 8], 4, 5, 12, 13));
    add(4 * g + 3, __builtin_shufflevector(rows[g], rows[g + 8], 6, 7, 14, 15));
  }
}

// Lane 16q+n holds rows 4q to 4q+3 of column n.
template <bool kBf16>
void run_mfma() {
  const Widened<kBf16, 2> a(operands.a);
  const Widened<kBf16, 2> b(operands.b);
  const auto add = [](int lane, Sums product) { give(lane, operands.c[lane] + product); };
  for (int half = 0; half < 2; ++half) {
    Floats8 columns[16];
    multiply(b, a, half, columns);
    for (int n = 0; n < 16; ++n) {
      add(half * 32 + n, __builtin_shufflevector(columns[n], columns[n], 0, 1, 2, 3));
      add(half * 32 + 16 + n, __builtin_shufflevector(columns[n], columns[n], 4, 5, 6, 7));
    }
  }
}

template <Instruction kInstruction>
void run_and_count() {
  kInstruction();
  if (settings.count) count_mma(scheduler.warp_stop.site);
}

[[noreturn, gnu::cold, gnu::noinline]] void fail_shuffle(Site site) {
  fail("shuffle from a lane outside the warp", site);
}

}  // namespace

uint32_t shuffle(uint32_t value, int source_lane, Site site) {
  if (source_lane < 0 || source_lane > scheduler.last_lane) fail_shuffle(site);
  const int lane = running_lane();
  operands.values[lane] = value;
  operands.source_lanes[lane] = source_lane;
  return converge<uint32_t>(run_shuffle, site);
}

int uniform(int value, Site site) {
  operands.values[running_lane()] = value;
  return converge<int>(run_uniform, site);
}

uint64_t ballot(bool vote, Site site) {
  operands.values[running_lane()] = vote ? 1 : 0;
  return converge<uint64_t>(run_ballot, site);
}

template <bool kTransposed>
Fragment ldmatrix_x4(const void* row, Site site) {
  row = check_shared<16, Access::read>(row, site);
  const unsigned lane = running_lane();
  std::memcpy(&operands.rows[lane / 8][lane % 8], row, sizeof(Halves8));
  return converge<Fragment>(run_ldmatrix<kTransposed>, site);
}

// Lane 4g+t holds pairs t and t+4 of rows g and g+8 of A, and of column g of B.
template <bool kBf16>
Sums mma_m16n8k16(Fragment a, uint64_t b, Sums c, Site site) {
  const unsigned lane = running_lane();
  const size_t g = lane / 4;
  const size_t t = lane % 4;
  for (size_t i = 0; i < 4; ++i) operands.a.pairs[t + i / 2 * 4][g + i % 2 * 8] = a[i];
  for (size_t i = 0; i < 2; ++i) operands.b.pairs[t + i * 4][g] = static_cast<uint32_t>(b >> (32 * i));
  operands.c[lane] = c;
  return converge<Sums>(run_and_count<run_mma<kBf16>>, site);
}

// Lane 16q+n holds pairs 2q and 2q+1 of row n of A, and of column n of B.
template <bool kBf16>
Sums mfma_16x16x16(uint64_t a, uint64_t b, Sums c, Site site) {
  const size_t lane = static_cast<unsigned>(running_lane());
  for (size_t i = 0; i < 2; ++i) {
    operands.a.pairs[lane / 16 * 2 + i][lane % 16] = static_cast<uint32_t>(a >> (32 * i));
    operands.b.pairs[lane / 16 * 2 + i][lane % 16] = static_cast<uint32_t>(b >> (32 * i));
  }
  operands.c[lane] = c;
  return converge<Sums>(run_and_count<run_mfma<kBf16>>, site);
}

template Fragment ldmatrix_x4<false>(const void*, Site);
template Fragment ldmatrix_x4<true>(const void*, Site);
template Sums mma_m16n8k16<false>(Fragment, uint64_t, Sums, Site);
template Sums mma_m16n8k16<true>(Fragment, uint64_t, Sums, Site);
template Sums mfma_16x16x16<false>(uint64_t, uint64_t, Sums, Site);
template Sums mfma_16x16x16<true>(uint64_t, uint64_t, Sums, Site);

}  // namespace attncheck::gpu::emulator
