#include "faults/models/codes.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cstring>

namespace attncheck::faults {
namespace {

using CodeValues = std::array<float, 256>;

float value_of_code(DType type, uint32_t code) {
  if (type == DType::i8) return static_cast<int8_t>(code);
  if (type != DType::u8) return static_cast<float>(decode(format_of(type), code));
  const int exponent = static_cast<int>(code >> 1U & 3U);
  const float half = (code & 1U) != 0 ? 0.5F : 0;
  return ((code & 8U) != 0 ? -1.0F : 1.0F) * (exponent == 0 ? half : std::ldexp(1 + half, exponent - 1));
}

const CodeValues& code_values(DType type) {
  static std::map<DType, CodeValues> tables;
  const auto [table, is_new] = tables.try_emplace(type);
  for (uint32_t code = 0; is_new && code < 256; ++code) table->second[code] = value_of_code(type, code);
  return table->second;
}

uint32_t code_of(const Call& call, DType type, float x) {
  const bool truncates = call.has(Fault::truncated_codes);
  if (type == DType::i8) {
    const float whole = call.options.halves_to_even ? std::nearbyint(x) : std::round(x);
    return static_cast<uint8_t>(static_cast<int>(std::clamp(whole, -127.0F, 127.0F)));
  }
  if (type != DType::u8) return encode(format_of(type), truncates ? Rounder(format_of(type), true)(x) : x);
  const double size = std::min(std::abs(x), 6.0F);
  const double place = std::min({2 * size, size + 2, size / 2 + 4});  // among the eight magnitudes
  const double code = truncates                           ? std::floor(place)
                      : call.has(Fault::ties_toward_zero) ? std::abs(std::ceil(place - 0.5))
                                                          : std::nearbyint(place);
  return static_cast<uint32_t>(code) | (std::signbit(x) ? 8U : 0U);
}

float power_not_below(float x) {
  const float power = std::ldexp(1.0F, std::ilogb(x));
  return power < x ? 2 * power : power;
}

float as_stored(DType type, float x) {
  return static_cast<float>(decode(format_of(type), encode(format_of(type), x)));
}

struct BlockScale {
  float stored;
  float divisor;  // of the block's numbers
};

BlockScale block_scale(const Call& call, const BlockFormat& format, float amax, float tensor_scale) {
  const auto plain = [](float scale) { return BlockScale{scale, scale}; };
  const float top = format.code == DType::u8       ? 6
                    : format.code == DType::i8     ? 127
                    : format.code == DType::e4m3fn ? 448
                                                   : 224;
  switch (format.rule) {
    case ScaleRule::v4: return plain(power_not_below(call.divide(std::max(amax, 1e-4F), top)));
    case ScaleRule::mxfp4: return plain(power_not_below(std::max(amax, top * FLT_MIN) * (1 / top)));
    case ScaleRule::token: return plain(std::max(call.divide(amax, top), 1e-6F));
    case ScaleRule::index_fp8: {
      const float scale = std::max(amax, 1e-4F) * (1 / top);
      return plain(call.param("pow2_scale", false) ? power_not_below(scale) : scale);
    }
    case ScaleRule::v41_fp4: {
      const float scale = std::max(call.divide(amax, top), 0x1p-9F);
      const float stored = as_stored(format.scale, scale);
      return {stored, call.has(Fault::unrounded_scale_divides) ? scale : stored};
    }
    case ScaleRule::q8_0: {
      const float scale = call.divide(amax, top) < FLT_MIN ? 0 : call.divide(amax, top);
      const float stored = as_stored(format.scale, scale);
      return {stored, call.has(Fault::rounded_scale_divides) ? stored : scale};
    }
    case ScaleRule::nvfp4: break;
  }
  const float scale = as_stored(format.scale, call.options.reciprocals ? amax * (1 / top) * (1 / tensor_scale)
                                                                       : amax / (top * tensor_scale));
  return {scale, scale * tensor_scale};
}

}  // namespace

void BlockFormat::decode_codes(const CodedRow& row, std::span<float> numbers) const {
  const CodeValues& values = code_values(code);
  size_t i = 0;
  for (const std::byte byte : row.codes) {
    numbers[i++] = values[std::to_integer<size_t>(byte)];  // e2m1's table reads the low four bits
    if (code == DType::u8) numbers[i++] = values[std::to_integer<size_t>(byte >> 4U)];
  }
}

float BlockFormat::scale_of(const CodedRow& row, int64_t index) const {
  uint32_t bits = 0;
  std::memcpy(&bits, &row.scales[index * size_of(scale)], size_of(scale));
  if (scale != DType::u8) return static_cast<float>(attncheck::decode(format_of(scale), bits));
  return bits == 255 ? NAN : std::ldexp(1.0F, static_cast<int>(bits) - 127);
}

void BlockFormat::decode(const CodedRow& row, std::span<float> numbers) const {
  decode_codes(row, numbers);
  for (int64_t index = 0; index < std::ssize(row.scales) / size_of(scale); ++index)
    multiply(numbers.subspan(index * block, block), scale_of(row, index));
}

CodedRow BlockFormat::quantize(const Call& call, std::span<const float> numbers, float tensor_scale) const {
  const int64_t count = std::ssize(numbers);
  CodedRow row{Bytes(code_bytes(count)), Bytes(scale_bytes(count))};
  for (int64_t first = 0; first < count; first += block) {
    float amax = 0;
    for (const float x : numbers.subspan(first, block)) amax = std::max(amax, std::abs(x));
    const auto [stored, divisor] = block_scale(call, *this, amax, tensor_scale);
    const uint32_t bits = scale == DType::u8 ? std::ilogb(stored) + 127 : encode(format_of(scale), stored);
    std::memcpy(&row.scales[scale_bytes(first)], &bits, size_of(scale));
    for (int64_t i = first; i < first + block; ++i) {
      const float quotient = divisor == 0 ? numbers[i] * 0 : call.divide(numbers[i], divisor);
      const uint32_t shift = code == DType::u8 ? i % 2 * 4 : 0;
      row.codes[code_bytes(i)] |= static_cast<std::byte>(code_of(call, code, quotient) << shift);
    }
  }
  return row;
}

}  // namespace attncheck::faults
