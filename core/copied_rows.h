// What the operations that only copy rows accept.
#pragma once

#include "core/arguments.h"

namespace attncheck {

// u8 is for packed cache entries.
inline const DTypes kCopiedTypes{DType::f32,      DType::f16,  DType::bf16, DType::e4m3fn,
                                 DType::e4m3fnuz, DType::e5m2, DType::u8};

inline constexpr int64_t kMostCopiedWidth = int64_t{1} << 24;

// A tensor [rows,E].
inline Tensor read_copied_rows(const Arguments& arguments, const std::string& name, const char* rows) {
  Tensor tensor = arguments.tensor(name, kCopiedTypes, {{rows}, {"E"}});
  expect_size("the number of rows of " + name, tensor.shape[0], 0, INT32_MAX);
  expect_size("the width of " + name, tensor.shape[1], 1, kMostCopiedWidth);
  return tensor;
}

}  // namespace attncheck
