// The codes and the scale of a quantized block as bytes, in each type that they may have.
#pragma once

#include <cstring>

#include "core/dtype.h"
#include "core/microscaling.h"

namespace attncheck {

struct CodeType {
  DType dtype;  // FP8, i8, or u8 for e2m1

  // Saturates. i8 rounds halves away from 0, and the others round ties to even.
  uint32_t encode(double value) const {
    if (dtype == DType::u8) return e2m1::encode(value);
    if (dtype != DType::i8) return attncheck::encode(format_of(dtype), value);
    return static_cast<uint8_t>(std::lround(std::clamp(value, -127.0, 127.0)));
  }
  double decode(uint32_t code) const {
    if (dtype == DType::u8) return e2m1::decode(code);
    return dtype == DType::i8 ? static_cast<int8_t>(code) : attncheck::decode(format_of(dtype), code);
  }
  double rounded(double value) const { return decode(encode(value)); }

  uint32_t at(const std::byte* codes, int64_t i) const {
    return dtype == DType::u8 ? e2m1::code_at(codes, i) : std::to_integer<uint32_t>(codes[i]);
  }
  void set(std::byte* codes, int64_t i, uint32_t code) const {
    if (dtype == DType::u8) {
      e2m1::set_code(codes, i, code);
    } else {
      codes[i] = static_cast<std::byte>(code);
    }
  }
};

struct ScaleType {
  DType dtype;  // f32, f16, e4m3fn, or u8 for e8m0

  size_t size() const { return std::min<size_t>(size_of(dtype), sizeof(float)); }

  // e8m0 takes only powers of two, which need no rounding.
  float rounded(float scale) const {
    if (dtype == DType::u8 || dtype == DType::f32) return scale;
    return static_cast<float>(decode(format_of(dtype), encode(format_of(dtype), scale)));
  }

  float load(const std::byte* bytes) const {
    uint32_t code = 0;
    std::memcpy(&code, bytes, size());
    if (dtype == DType::f32) return std::bit_cast<float>(code);
    return static_cast<float>(dtype == DType::u8 ? e8m0::decode(code) : decode(format_of(dtype), code));
  }
  void store(std::byte* bytes, float scale) const {
    const uint32_t code =
        dtype == DType::u8 ? e8m0::encode(std::max(scale, 0x1p-127F)) : encode(format_of(dtype), scale);
    std::memcpy(bytes, &code, size());
  }
};

}  // namespace attncheck
