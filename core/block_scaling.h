// How a block of numbers gets its scale and its codes. In fp32, with amax the block's largest magnitude, the
// scale is max(max(amax, least_amax) / (top * tensor_scale), least_scale), raised to a power of two if
// `pow2`, and rounded to `scale_type`. The codes are those of x / (scale * tensor_scale).
#pragma once

#include <cfloat>

#include "core/arguments.h"

namespace attncheck {

struct BlockScaling {
  DType format = DType::e4m3fn;  // of the codes: FP8, i8, or u8 for e2m1
  bool pow2 = false;
  bool divides = false;  // the reference divides by `top`, or multiplies by 1/top. A kernel may do either
  float top = 448;       // what amax becomes
  float least_amax = 0;
  float least_scale = 0;
  DType scale_type = DType::f32;  // or f16, e4m3fn, or u8 for e8m0
  int block = 0;                  // the numbers that share a scale; 0 if the operation says how many

  // The codes are those of x * (1 / scale), with the scale before its rounding. One under 2^-126 becomes 0.
  bool inverts = false;

  bool has_tensor_scale = false;
  float tensor_scale = 1;

  // Of so many codes, which must be an even number of e2m1.
  constexpr int64_t code_bytes(int64_t count) const { return format == DType::u8 ? count / 2 : count; }
  constexpr int64_t scale_bytes() const { return size_of(scale_type); }

  // The rule of `quantize` and of the index cache, from the parameters `format` and `pow2_scale`.
  static BlockScaling read(Arguments& in) {
    const DType named = dtype_named(in.choice("format", "e4m3fn", {"e4m3fn", "e4m3fnuz"}));
    return of_indexer(named, in.flag("pow2_scale", false));
  }
  static constexpr BlockScaling of_indexer(DType format, bool pow2) {
    return {format, pow2, false, top_of(format), 1e-4F, 0};
  }
  static constexpr BlockScaling of_mxfp4() {
    return {DType::u8, true, false, 6, 6 * FLT_MIN, 0, DType::u8, 32};
  }

  // The packed entries of MLA.
  static constexpr BlockScaling of_packed_entry(bool pow2) {
    return {DType::e4m3fn, pow2, true, 448, 0, pow2 ? 1e-4F : FLT_MIN, DType::f32, 128};
  }
  static constexpr BlockScaling of_v4() { return {DType::e4m3fn, true, true, 448, 1e-4F, 0, DType::u8, 64}; }
  static constexpr BlockScaling of_v41() { return {DType::e4m3fn, true, true, 448, 1e-4F, 0, DType::u8, 32}; }
  static constexpr BlockScaling of_v41_fp4() {
    return {DType::u8, false, true, 6, 0, 0x1p-9F, DType::e4m3fn, 16};
  }

  // The KV caches that hold their own scales.
  static constexpr BlockScaling of_token(DType format) {
    return {format, false, true, top_of(format), 0, 1e-6F, DType::f32, 0, true};
  }
  static constexpr BlockScaling of_q8_0(DType scale_type) {
    return {DType::i8, false, true, 127, 0, 0, scale_type, 32, true};
  }
  static constexpr BlockScaling of_nvfp4(float tensor_scale = 1) {
    return {DType::u8, false, true, 6, 0, 0, DType::e4m3fn, 16, false, true, tensor_scale};
  }

 private:
  static constexpr float top_of(DType format) {
    if (format == DType::i8) return 127;
    return format == DType::e4m3fnuz ? 224 : 448;
  }
};

}  // namespace attncheck
