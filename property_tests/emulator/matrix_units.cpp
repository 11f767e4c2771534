// How the cards add: sums that can be worked out by hand, and the vectors against the definition.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <random>
#include <utility>
#include <vector>

#include "core/formats.h"
#include "emulator/device/matrix_unit.h"

namespace attncheck::emulator {
namespace {

using enum MatrixUnit;
using Factors = std::vector<std::pair<double, double>>;

void put(Codes& codes, int line, const Line& values) {
  for (int k = 0; k < kDepth; k += 2) codes.pairs[k / 2][line] = values[k] | uint32_t{values[k + 1]} << 16U;
}

// c plus the products, as the instructions compute it.
float sum_on(MatrixUnit unit, const Factors& factors, float c, bool bf16 = false) {
  Line a{};
  Line b{};
  for (size_t k = 0; k < factors.size(); ++k) {
    a[k] = encode(bf16 ? kBF16 : kF16, factors[k].first);
    b[k] = encode(bf16 ? kBF16 : kF16, factors[k].second);
  }
  Codes x{};
  Codes y{};
  put(x, 0, a);
  put(y, 0, b);
  SumTile sums{};
  sums[0][0][0] = c;
  multiply_add(unit, bf16, x, y, 1, sums);
  const float sum = sums[0][0][0];
  EXPECT_EQ(sum, dot_product(unit, bf16, a, b, c));
  return sum;
}

TEST(MatrixUnits, NvidiaCutsEachTermAgainstTheAccumulator) {
  const Factors quarters(16, {0x1p-12, 0x1p-13});  // each is a quarter of the last place of 1
  EXPECT_EQ(sum_on(ampere, quarters, 1), 1);
  EXPECT_EQ(sum_on(hopper, quarters, 1), 1 + 0x1p-21);
  EXPECT_EQ(sum_on(hopper, Factors(16, {0x1p-13, 0x1p-13}), 1), 1);
  EXPECT_EQ(sum_on(cdna2, quarters, 1), 1 + 0x1p-21);
  EXPECT_EQ(sum_on(cdna3, quarters, 1), 1 + 0x1p-21);
}

TEST(MatrixUnits, NvidiaCutsTheSumTowardZeroAndAmdRoundsIt) {
  const Factors three_halves{{3 * 0x1p-12, 0x1p-12}};  // of the last place of 1
  for (const MatrixUnit unit : {ampere, hopper}) {
    EXPECT_EQ(sum_on(unit, three_halves, 1), 1 + 0x1p-23);
    EXPECT_EQ(sum_on(unit, {{-3 * 0x1p-12, 0x1p-12}}, -1), -1 - 0x1p-23);
  }
  for (const MatrixUnit unit : {cdna2, cdna3}) EXPECT_EQ(sum_on(unit, three_halves, 1), 1 + 0x1p-22);
}

TEST(MatrixUnits, HopperAlignsSixteenProductsAndAmpereEight) {
  Factors factors(16, {0, 0});
  factors[0] = {1, 1};
  factors[1] = {-1, 1};
  factors[8] = {0x1p-14, 0x1p-14};
  EXPECT_EQ(sum_on(ampere, factors, 0), 0x1p-28);
  EXPECT_EQ(sum_on(hopper, factors, 0), 0);
}

TEST(MatrixUnits, Cdna3RoundsTheAccumulatorDown) {
  const Factors cancelling{{1, 1}, {-1, 1}};
  EXPECT_EQ(sum_on(cdna3, cancelling, 0x1p-30F), 0);
  EXPECT_EQ(sum_on(cdna3, cancelling, -0x1p-30F), -0x1p-24);
}

TEST(MatrixUnits, ASubnormalIsAlignedByItsStoredExponent) {
  const Factors factors{{0x1p-24, 0x1p14}, {0x1p-13, 0x1p-13}};  // the first is 2^-10, but counts as 2^0
  for (const MatrixUnit unit : {ampere, hopper, cdna3}) {
    EXPECT_EQ(sum_on(unit, factors, 0), 0x1p-10);
    EXPECT_EQ(sum_on(unit, factors, 0, true), 0x1p-10 + 0x1p-26);  // 2^-24 is a normal bf16 number
  }
  EXPECT_EQ(sum_on(cdna2, factors, 0), 0x1p-26);
}

TEST(MatrixUnits, TheLargestSignificandsDoNotOverflow) {
  const double most = 2 - 0x1p-10;
  EXPECT_EQ(sum_on(hopper, Factors(16, {most, most}), 1), 16 * most * most + 1);
}

// Each tile has its own centre and spread of exponents, so that all of the range is met, and some have zeros,
// infinities and NaN.
TEST(MatrixUnits, TheVectorsGiveTheBitsOfTheDefinition) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must repeat
  const auto below = [&](int n) { return static_cast<int>(random() % n); };
  for (int tile = 0; tile < 480; ++tile) {
    const auto unit = static_cast<MatrixUnit>(tile % 4);
    const bool bf16 = tile / 4 % 2 == 1;
    const int bias = bf16 ? 127 : 15;
    const int centre = below(2 * bias + 1);
    const int spread = 1 << below(6);
    const int zeros = 3 * below(4);
    const auto some_line = [&] {
      Line line{};
      for (uint16_t& code : line) {
        const int field = std::clamp(centre + below(spread) - spread / 2, 0, 2 * bias + 1);
        const int fraction = below(4) == 0 ? 0 : below(bf16 ? 128 : 1024);
        code = below(2) << 15 | (below(10) < zeros ? 0 : field << (bf16 ? 7 : 10) | fraction);
      }
      return line;
    };
    std::array<Line, 16> a{};
    std::array<Line, 16> b{};
    Codes x{};
    Codes y{};
    for (int i = 0; i < 16; ++i) {
      put(x, i, a[i] = some_line());
      put(y, i, b[i] = some_line());
    }
    SumTile sums{};
    std::array<float, 256> expected{};
    for (int i = 0; i < 256; ++i) {
      const auto significand = static_cast<float>(below(1 << 25) - (1 << 24));
      const float c = below(4) == 0 ? 0 : std::ldexp(significand, 2 * (centre - bias) - 50 + below(64));
      sums[i % 16 / 8][i / 16][i % 8] = c;
      expected[i] = dot_product(unit, bf16, a[i / 16], b[i % 16], c);
    }
    multiply_add(unit, bf16, x, y, 2, sums);
    for (int i = 0; i < 256; ++i) {
      const float sum = sums[i % 16 / 8][i / 16][i % 8];
      if (std::isnan(sum) && std::isnan(expected[i])) continue;
      ASSERT_EQ(std::bit_cast<uint32_t>(sum), std::bit_cast<uint32_t>(expected[i])) << tile << ", " << i;
    }
  }
}

}  // namespace
}  // namespace attncheck::emulator
