// One sum of a matrix unit. float64 holds every product and every aligned sum exactly.
#include "emulator/device/matrix_unit.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <span>

namespace attncheck::emulator {
namespace {

constexpr double kLeastNormal = 0x1p-126;  // of fp32 and bf16
constexpr double kInfinite = std::numeric_limits<double>::infinity();

struct Term {
  double value = 0;
  double power = 0;  // 2 to the exponent that it is stored with, or 0 for a zero
};

// A subnormal is stored with the exponent of the least normal number.
Term stored(double value, double least_normal) {
  const auto power = std::bit_cast<double>(std::bit_cast<uint64_t>(value) & uint64_t{0x7ff} << 52U);
  return {value, value == 0 ? 0 : std::max(power, least_normal)};
}

Term operand(MatrixUnit unit, bool bf16, uint16_t code) {
  const double least_normal = bf16 ? kLeastNormal : 0x1p-14;
  const float value =
      bf16 ? std::bit_cast<float>(uint32_t{code} << 16U) : static_cast<float>(std::bit_cast<_Float16>(code));
  return unit == MatrixUnit::cdna2 && std::abs(value) < least_normal ? Term{} : stored(value, least_normal);
}

double toward_zero(double value, double step) { return std::trunc(value / step) * step; }
double downward(double value, double step) { return std::floor(value / step) * step; }
double power_in_fp32(double value) { return std::max(stored(value, kLeastNormal).power, kLeastNormal); }

double largest_power(std::span<const Term> terms, double at_least) {
  for (const Term& term : terms) at_least = std::max(at_least, term.power);
  return at_least;
}

double aligned_sum(std::span<const Term> terms, double step) {
  double sum = 0;
  for (const Term& term : terms) sum += toward_zero(term.value, step);
  return sum;
}

float nvidia_step(MatrixUnit unit, std::span<const Term> products, float c) {
  // A zero is aligned as if it had this exponent.
  const double zero_power = unit == MatrixUnit::hopper ? 0x1p-133 : 0x1p-132;
  const bool has_zero = c == 0 || std::ranges::count(products, 0.0, &Term::value) > 0;
  const double top =
      largest_power(products, std::max(stored(c, kLeastNormal).power, has_zero ? zero_power : 0));
  const double step = top / (1 << fraction_bits_of(unit));
  const double sum = aligned_sum(products, step) + toward_zero(c, step);
  return static_cast<float>(toward_zero(sum, power_in_fp32(sum) * 0x1p-23)) + 0.0F;
}

float cdna3_step(std::span<const Term> products, float c) {
  const double top_product = largest_power(products, 0x1p-300);  // under any product of two bf16 numbers
  const double dot = aligned_sum(products, top_product * 0x1p-24);
  const double top = std::max(top_product, power_in_fp32(c));
  const double sum = downward(dot, top * 0x1p-32) + downward(c, top * 0x1p-24);
  return static_cast<float>(downward(sum, power_in_fp32(sum) * 0x1p-31));
}

float cdna2_step(std::span<const Term> products, float c) {
  const auto flushed = [](float x) { return std::abs(x) < kLeastNormal ? x * 0 : x; };
  const auto product = [&](int k) { return flushed(static_cast<float>(products[k].value)); };
  return flushed(c + flushed(flushed(product(0) + product(1)) + flushed(product(2) + product(3))));
}

}  // namespace

float dot_product(MatrixUnit unit, bool bf16, const Line& a, const Line& b, float c) {
  std::array<Term, kDepth> products;
  for (int k = 0; k < kDepth; ++k) {
    const Term x = operand(unit, bf16, a[k]);
    const Term y = operand(unit, bf16, b[k]);
    products[k] = {x.value * y.value, x.power * y.power};
    if (unit == MatrixUnit::cdna3 && std::abs(products[k].value) >= 0x1p128) products[k].value *= kInfinite;
  }
  if (unit == MatrixUnit::cdna2 && std::abs(c) < kLeastNormal) c = 0;
  for (int first = 0; first < kDepth; first += block_of(unit)) {
    const auto block = std::span<const Term>(products).subspan(first, block_of(unit));
    double plain = c;
    for (const Term& product : block) plain += product.value;
    if (unit == MatrixUnit::cdna2) {
      c = cdna2_step(block, c);
    } else if (!std::isfinite(plain)) {
      c = static_cast<float>(plain);
    } else {
      c = unit == MatrixUnit::cdna3 ? cdna3_step(block, c) : nvidia_step(unit, block, c);
    }
  }
  return c;
}

}  // namespace attncheck::emulator
