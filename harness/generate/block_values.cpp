#include "harness/generate/block_values.h"

#include "core/stored_codes.h"

namespace attncheck {
namespace {

// `value` in the type, moved by `steps` units in the last place. fp32's subnormals, which a kernel may flush,
// are 0.
double nudged(double value, DType dtype, int64_t steps) {
  const Format format = format_of(dtype);
  const int64_t code = std::clamp<int64_t>(encode(format, std::abs(value)) + steps, 0, format.largest_code());
  const double magnitude = decode(format, code);
  return std::copysign(magnitude < FLT_MIN ? 0 : magnitude, value);
}

int64_t usually_no_step(KeyedRandom random) { return random.chance(0.6) ? 0 : 2 * random("up").below(2) - 1; }

double signed_by(double magnitude, KeyedRandom random) {
  return random("sign").chance(0.5) ? -magnitude : magnitude;
}

// With three significant bits, so that its product with a midpoint, which has five, is exact even in bf16.
double short_scale(KeyedRandom random, bool power_of_two) {
  return std::ldexp(power_of_two ? 4 : 4 + static_cast<double>(random("bits").below(4)),
                    -2 - static_cast<int>(random.below(8)));
}

// Half way between two neighbouring codes, from 0 up to `top`.
double some_midpoint(CodeType type, double top, KeyedRandom random) {
  const auto code = static_cast<uint32_t>(random.below(type.encode(top)));
  return (type.decode(code) + type.decode(code + 1)) / 2;
}

// From the largest code down to below the least.
double octaves_of(DType codes) {
  if (!is_fp8(codes)) return codes == DType::i8 ? 10 : 7;
  return (1 << format_of(codes).exponent_bits) + format_of(codes).mantissa_bits + 2;
}

// A number whose quotient by `scale` is as the family wants it. Only `wide` passes `top`.
double scaled_value(const BlockValues& values, DType codes, double top, double scale, KeyedRandom random) {
  if (values.family == BlockFamily::ties) {
    const double midpoint = some_midpoint({codes}, top, random);
    return nudged(signed_by(midpoint * scale, random), values.dtype, usually_no_step(random("step")));
  }
  if (values.family == BlockFamily::wide) {  // from below the least code to above the largest, and both zeros
    const double octaves = octaves_of(codes);
    const double magnitude =
        random("zero").chance(0.05) ? 0 : top * scale * std::exp2(random.uniform(-octaves, 2));
    return nudged(signed_by(magnitude, random), values.dtype, 0);
  }
  const double value = random.normal() * top * scale / 3.5;
  return std::abs(value) < FLT_MIN ? 0 : value;
}

// The scale below which a rule does something else: it has a floor there, or its scales become 0.
double least_scale_of(const BlockScaling& rule) {
  if (rule.scale_type == DType::f16) return 0x1p-22;
  return rule.scale_type == DType::e4m3fn ? 0x1p-9 : FLT_MIN;
}

// A scale at which the rule's own rounding turns: a tie of a narrow type, or else a power of two.
double edge_scale(const BlockScaling& rule, KeyedRandom random) {
  if (rule.scale_type == DType::e4m3fn) return some_midpoint({DType::e4m3fn}, 448, random);
  const double tie = rule.scale_type == DType::f16 ? 1 + (2 * random("tie").below(32) + 1) * 0x1p-11 : 1;
  return std::ldexp(tie, static_cast<int>(random.below(20)) - 13);
}

double wide_amax(const BlockValues& values, const BlockScaling& rule, KeyedRandom random) {
  if (rule.scale_type == DType::e4m3fn)
    return rule.tensor_scale * std::exp2(random.uniform(-9, 14));  // saturates
  const double most = rule.scale_type == DType::f16 ? 22.9 : 129;  // an f16 scale must not overflow
  return std::exp2(random.uniform(-12, values.dtype == DType::f16 ? 17 : most));
}

double amax_for(const BlockValues& values, const BlockScaling& rule, KeyedRandom random) {
  const auto in_type = [&](double amax) { return nudged(amax, values.dtype, 0); };
  const double top = double{rule.top} * rule.tensor_scale;
  switch (values.family) {
    case BlockFamily::ties:  // a midpoint of i8 has all of bf16's eight bits
      return in_type(
          top * short_scale(random, rule.pow2 || (rule.format == DType::i8 && values.dtype == DType::bf16)));
    case BlockFamily::wide: return in_type(wide_amax(values, rule, random));
    case BlockFamily::zeros: return random("empty").chance(0.5) ? 0 : in_type(random.uniform(1, 4));
    case BlockFamily::tiny: {  // on both sides of the floor
      const double floor = std::max(rule.least_amax, rule.least_scale * rule.top);
      return in_type((floor > 0 ? floor : least_scale_of(rule) * top) * std::exp2(random.uniform(-4, 2)));
    }
    case BlockFamily::powers:
      return nudged(top * edge_scale(rule, random), values.dtype, usually_no_step(random("step")));
    default: return in_type(std::exp2(random.uniform(-2, 5)));
  }
}

}  // namespace

SettingRows<BlockValues, Tensor> BlockValues::settings(bool own_scales) {
  const Names families(kBlockFamilyNames.begin(), kBlockFamilyNames.end() - (own_scales ? 0 : 3));
  SettingRows<BlockValues, Tensor> rows;
  rows.add(Setting::choice("family", families)).member(&BlockValues::family).shrinks_to("normal");
  rows.add(Setting::choice("dtype", names_of(kOutputTypes)))
      .member(&BlockValues::dtype)
      .read(&Tensor::dtype)
      .shrinks_to("bf16");
  return rows;
}

BlockValues BlockValues::draw(Draw& draw, bool own_scales) {
  Draw::Weighted families{{"normal", 1}, {"ties", 2}, {"wide", 1.5}};
  if (own_scales) families.insert(families.end(), {{"zeros", 1}, {"tiny", 1}, {"powers", 1.5}});
  return {enum_named<BlockFamily>("family", draw.choice("family", families), kBlockFamilyNames),
          dtype_named(draw.choice("dtype", {{"bf16", 2}, {"f16", 1}, {"f32", 1}}))};
}

std::vector<BlockValues> BlockValues::shrinks() const {
  Shrinks<BlockValues> shrinks(*this);
  settings_of<BlockValues>().shrink(shrinks);
  return shrinks.take();
}

void BlockValues::fill(std::span<double> block, const BlockScaling& rule, KeyedRandom random) const {
  const double amax = amax_for(*this, rule, random("amax"));
  const int64_t width = std::ssize(block);
  for (int64_t i = 0; i < width; ++i) {
    const double value = scaled_value(*this, rule.format, rule.top, amax / rule.top, random[i]);
    block[i] = std::abs(value) < amax ? value : std::copysign(0.0, value);
  }
  // One number alone sets the scale, so a reduction that misses it shows.
  const KeyedRandom peak = random("peak");
  block[peak("edge").chance(0.3) ? (width - 1) * peak.below(2) : peak.below(width)] = signed_by(amax, peak);
}

double BlockValues::given_scale(KeyedRandom random) const {
  return family == BlockFamily::ties ? short_scale(random, false)
                                     : static_cast<float>(std::exp2(random.uniform(-7, 1)));
}

void BlockValues::fill(std::span<double> row, DType format, double scale, KeyedRandom random) const {
  const DType codes = is_fp8(format) ? format : DType::e4m3fn;
  const double top =
      family == BlockFamily::ties || family == BlockFamily::wide ? largest(format_of(codes)) : 3.5 / scale;
  for (int64_t i = 0; i < std::ssize(row); ++i) row[i] = scaled_value(*this, codes, top, scale, random[i]);
}

}  // namespace attncheck
