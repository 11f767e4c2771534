#include "harness/ops/indexer/quantized_row.h"

#include <cmath>

#include "core/error.h"
#include "harness/judge/element_verdict.h"
#include "harness/types/placement.h"
#include "reference/codes.h"

namespace attncheck {
namespace {

using reference::kTiniest;

// For a quotient by the scale, or a product with its reciprocal; and for the products that make a weight.
constexpr double kScalarError = 8 * reference::kEps;

reference::Rounding to_nearest(const Format& format) {
  const double relative = std::ldexp(1.0, -format.mantissa_bits - 1);
  return {relative, std::ldexp(relative, 1 - format.bias)};
}

}  // namespace

Interval Interval::times(Interval factor) const {
  const double least = std::min(low * factor.low, low * factor.high);
  const double most = std::max(high * factor.low, high * factor.high);
  return {least - kScalarError * std::abs(least) - kTiniest, most + kScalarError * std::abs(most) + kTiniest};
}

QuantizedRow::QuantizedRow(const IndexerArgs& args, const Tensor& value, const Tensor& bound,
                           const reference::Rounding& to_bf16)
    : args_(args),
      format_(format_of(args.code_type())),
      to_code_(to_nearest(format_)),
      // Unquantized, a rounding to the nearest bf16 is what makes the code.
      to_bf16_(args.is_quantized() || to_bf16.biased ? to_bf16 : reference::Rounding{}) {
  const std::vector<double> values = reference::row_of(value, value.data);
  const std::vector<double> bounds = reference::row_of(bound, bound.data);
  for (size_t i = 0; i < values.size(); ++i) {
    const double error = bounds[i] + to_bf16_.at(std::abs(values[i]) + bounds[i]);
    numbers_.push_back({values[i] - error, values[i] + error});
  }
  if (args.is_quantized()) find_scale();
}

void QuantizedRow::find_scale() {
  Interval amax;
  for (const Interval& x : numbers_)
    amax = {std::max({amax.low, x.low, -x.high}), std::max(amax.high, x.magnitude())};
  amax = amax.times({1, 1});  // which covers the rounding of its ends to fp32
  const auto scales_of = [&](double end) {
    const auto narrow = static_cast<float>(std::clamp<double>(end, 0, FLT_MAX));
    return std::minmax({reference::scale_of(narrow, args_.scaling, false),
                        reference::scale_of(narrow, args_.scaling, true)});
  };
  scale_ = {scales_of(amax.low).first, scales_of(amax.high).second};
  if (scale_.low < kTiniest) scale_ = {0, std::max(scale_.high, kTiniest)};  // flushed, or raised
  any_scale_ = scale_.low == 0 && amax.low < kTiniest;
}

Verdict QuantizedRow::take_scale(float given) {
  int exponent = 0;
  const bool pow2 = given == 0 || std::frexp(given, &exponent) == 0.5F;
  const bool by_formula = scale_.holds(given) && (pow2 || !args_.scaling.pow2);
  if (by_formula || (any_scale_ && given > 0 && std::isfinite(given))) {
    if (!by_formula) std::ranges::fill(numbers_, Interval{});
    scale_ = {given, given};
    any_scale_ = false;
    return {};
  }
  const bool unwritten = is_unwritten(reinterpret_cast<const std::byte*>(&given), DType::f32);
  return Verdict::failure(kind_of_wrong_number(given, unwritten),
                          fmt::format("the scale {}, expected {}from {:.6g} to {:.6g}",
                                      unwritten ? "was never written" : fmt::format("is {:.6g}", given),
                                      args_.scaling.pow2 ? "a power of two " : "", scale_.low, scale_.high));
}

Verdict QuantizedRow::take_codes(const std::vector<double>& codes) {
  if (std::ranges::any_of(codes, [](double code) { return code != 0; })) any_scale_ = false;
  if (!args_.scaling.pow2 || scale_.low == 0) return judge_codes(codes, scale_);
  // The codes usually fit only one of the powers of two.
  Interval fitting{kInfinity, 0};
  Verdict failure;
  for (int exponent = std::ilogb(scale_.low); exponent <= std::ilogb(scale_.high); ++exponent) {
    const double power = std::ldexp(1.0, exponent);
    const Verdict verdict = judge_codes(codes, {power, power});
    if (verdict.failed()) {
      failure = verdict;
    } else {
      fitting = {std::min(fitting.low, power), power};
    }
  }
  if (fitting.high == 0) return failure;
  scale_ = fitting;
  return {};
}

// Rounding is monotonic, so a code lies between those of its interval's ends.
Verdict QuantizedRow::judge_codes(const std::vector<double>& codes, Interval scale) const {
  for (size_t i = 0; i < codes.size(); ++i) {
    // A scale that fp32 may flush has no reciprocal, and makes any number 0.
    const Interval quotient = scale.low < kTiniest ? Interval{-kInfinity, kInfinity}
                                                   : numbers_[i].times({1 / scale.high, 1 / scale.low});
    if (quotient.holds(codes[i]) && std::abs(codes[i]) <= top()) continue;
    const Interval allowed{code_of(quotient.low), code_of(quotient.high)};
    if (allowed.holds(codes[i])) continue;
    const std::string expected = allowed.low == allowed.high
                                     ? fmt::format("{:g}", allowed.low)
                                     : fmt::format("from {:g} to {:g}", allowed.low, allowed.high);
    return Verdict::failure(
        kind_of_wrong_number(codes[i]),
        fmt::format("number {} is {:g}, expected {} for {:.5g} ± {:.2g} at a scale of {:.5g}", i, codes[i],
                    expected, numbers_[i].centre(), numbers_[i].radius(), scale.centre()));
  }
  return {};
}

bool QuantizedRow::is_undecided() const {
  const auto has_a_code = [&](const Interval& x) { return std::abs(x.centre()) > least_code_rounding(); };
  return std::ranges::any_of(numbers_, has_a_code) &&
         !judge_codes(std::vector<double>(numbers_.size()), scale_).failed();
}

Interval QuantizedRow::dequantized(int64_t i) const {
  const Interval x = numbers_[i].times({1, 1});
  const double error = code_rounding(i);
  return {x.low - error, x.high + error};
}

// Truncation errs by half of its most, on average. Numbers below the least code all become 0.
double QuantizedRow::rounding_bias() const {
  double squares = 0;
  for (int64_t i = 0; i < std::ssize(numbers_); ++i) {
    const double mean = (to_bf16_.biased ? bf16_rounding(i) / 2 : 0) + least_code_rounding() +
                        kScalarError * numbers_[i].magnitude() + 2 * kTiniest;
    squares += mean * mean;
  }
  return std::sqrt(squares);
}

double QuantizedRow::bf16_rounding(int64_t i) const { return to_bf16_.at(numbers_[i].magnitude()); }

double QuantizedRow::least_code_rounding() const {
  return to_code_.absolute * scale_.high + (scale_.low < kTiniest ? 2 * top() * kTiniest : 0);
}

// Half a step of the format, at the coarsest scale. Between powers of two only the least step differs.
double QuantizedRow::code_rounding(int64_t i) const {
  const double size = numbers_[i].times({1, 1}).magnitude();
  double error = to_code_.relative * size;
  if (scale_.low >= kTiniest)
    error =
        std::min(error, to_code_.at(size / (args_.scaling.pow2 ? scale_.high : scale_.low)) * scale_.high);
  return std::max(error, least_code_rounding());
}

}  // namespace attncheck
