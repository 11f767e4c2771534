// The arguments of `hadamard`; docs/operations/indexer.md defines it.
#pragma once

#include <bit>

#include "core/indexer/quantize.h"
#include "core/limits.h"

namespace attncheck {

constexpr bool is_power_of_two(int64_t n) { return std::has_single_bit(static_cast<uint64_t>(n)); }

struct HadamardArgs {
  Tensor x;  // [T,n]

  static HadamardArgs read(const Tensors& inputs, const Params& params);
  void check_values() const { expect_finite(x); }
  std::vector<Output> outputs() const { return {{"y", x.dtype, x.shape}}; }

  int64_t tokens() const { return x.shape[0]; }
  int64_t width() const { return x.shape[1]; }
};

}  // namespace attncheck
