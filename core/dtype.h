#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "core/formats.h"

namespace attncheck {

// The values are those of attncheck_dtype in the C interface.
enum class DType : uint8_t { f64, f32, f16, bf16, e4m3fn, e4m3fnuz, e5m2, i32, i64, u8, boolean, i8 };

constexpr bool is_real(DType dtype) { return dtype <= DType::e5m2; }
constexpr bool is_fp8(DType dtype) { return dtype >= DType::e4m3fn && dtype <= DType::e5m2; }

constexpr int64_t size_of(DType dtype) {
  switch (dtype) {
    case DType::f64:
    case DType::i64: return 8;
    case DType::f32:
    case DType::i32: return 4;
    case DType::f16:
    case DType::bf16: return 2;
    default: return 1;
  }
}

// For the real types other than f64.
constexpr Format format_of(DType dtype) {
  switch (dtype) {
    case DType::f16: return kF16;
    case DType::bf16: return kBF16;
    case DType::e4m3fn: return kE4M3FN;
    case DType::e4m3fnuz: return kE4M3FNUZ;
    case DType::e5m2: return kE5M2;
    default: return kF32;
  }
}

const std::string& name_of(DType dtype);
const std::string& safetensors_name_of(DType dtype);
DType dtype_named(std::string_view name);
DType dtype_from_safetensors(std::string_view name);

}  // namespace attncheck
