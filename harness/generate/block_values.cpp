#include "harness/generate/block_values.h"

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

// A number whose quotient by `scale` is as the family wants it. Only `wide` passes `top`.
double scaled_value(const BlockValues& values, const Format& format, double top, double scale,
                    KeyedRandom random) {
  if (values.family == BlockFamily::ties) {
    const auto code = static_cast<uint32_t>(random.below(encode(format, top)));
    const double midpoint = (decode(format, code) + decode(format, code + 1)) / 2;
    return nudged(signed_by(midpoint * scale, random), values.dtype, usually_no_step(random("step")));
  }
  if (values.family == BlockFamily::wide) {  // from below the least code to above the largest, and both zeros
    const double octaves = (1 << format.exponent_bits) + format.mantissa_bits + 2;
    const double magnitude =
        random("zero").chance(0.05) ? 0 : top * scale * std::exp2(random.uniform(-octaves, 2));
    return nudged(signed_by(magnitude, random), values.dtype, 0);
  }
  const double value = random.normal() * top * scale / 3.5;
  return std::abs(value) < FLT_MIN ? 0 : value;
}

double amax_for(const BlockValues& values, const BlockScaling& rule, KeyedRandom random) {
  const auto in_type = [&](double amax) { return nudged(amax, values.dtype, 0); };
  switch (values.family) {
    case BlockFamily::ties: return rule.top * short_scale(random, rule.pow2);
    case BlockFamily::wide:
      return in_type(std::exp2(random.uniform(-12, values.dtype == DType::f16 ? 17 : 129)));
    case BlockFamily::zeros: return random("empty").chance(0.5) ? 0 : in_type(random.uniform(1, 4));
    case BlockFamily::tiny:  // on both sides of the floor
      return in_type(std::max(rule.least_amax, rule.least_scale * rule.top) *
                     std::exp2(random.uniform(-4, 2)));
    case BlockFamily::powers:
      return nudged(std::ldexp(rule.top, static_cast<int>(random.below(20)) - 13), values.dtype,
                    usually_no_step(random("step")));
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
    const double value = scaled_value(*this, format_of(rule.format), rule.top, amax / rule.top, random[i]);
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
  const Format codes = format_of(is_fp8(format) ? format : DType::e4m3fn);
  const double top =
      family == BlockFamily::ties || family == BlockFamily::wide ? largest(codes) : 3.5 / scale;
  for (int64_t i = 0; i < std::ssize(row); ++i) row[i] = scaled_value(*this, codes, top, scale, random[i]);
}

}  // namespace attncheck
