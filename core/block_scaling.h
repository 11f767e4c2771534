// How a block of numbers gets its FP8 scale. In fp32, with amax the block's largest magnitude:
// max(max(amax, least_amax) / top, least_scale), raised to a power of two if `pow2`.
#pragma once

#include <cfloat>

#include "core/arguments.h"

namespace attncheck {

struct BlockScaling {
  DType format = DType::e4m3fn;
  bool pow2 = false;
  bool divides = false;  // the reference divides by `top`, or multiplies by 1/top. A kernel may do either
  float top = 448;       // what amax becomes
  float least_amax = 0;
  float least_scale = 0;

  // The rule of `quantize` and of the index cache, from the parameters `format` and `pow2_scale`.
  static BlockScaling read(Arguments& in) {
    const DType named = dtype_named(in.choice("format", "e4m3fn", {"e4m3fn", "e4m3fnuz"}));
    return of_indexer(named, in.flag("pow2_scale", false));
  }
  static BlockScaling of_indexer(DType format, bool pow2) {
    return {format, pow2, false, format == DType::e4m3fnuz ? 224.0F : 448.0F, 1e-4F, 0};
  }
  static BlockScaling of_packed_entry(bool pow2) {
    return {DType::e4m3fn, pow2, true, 448, 0, pow2 ? 1e-4F : FLT_MIN};
  }
};

}  // namespace attncheck
