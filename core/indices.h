// Checked reads of index tensors.
#pragma once

#include "core/arguments.h"
#include "core/error.h"
#include "core/limits.h"

namespace attncheck {

// The entry at `index`, which must be `what`: a number from `least` to `most`.
template <class... Index>
int64_t checked_entry(const Tensor& tensor, std::string_view what, int64_t least, int64_t most,
                      Index... index) {
  const int64_t value = tensor.integer(index...);
  if (value >= least && value <= most) return value;
  reject("{}{} is {}, but must be {}, {}", tensor.name, to_string(Shape{index...}), value, what,
         least <= most ? fmt::format("from {} to {}", least, most) : "and there is none");
}

// The sum of `lengths` [B], each of which is checked.
inline int64_t total_length(const Tensor& lengths) {
  int64_t total = 0;
  for (int64_t b = 0; b < lengths.shape[0]; ++b)
    total += checked_entry(lengths, "a length", 0, limits::kTokens, b);
  return total;
}

// A parameter that has no default.
inline int64_t required_size(Arguments& arguments, const std::string& name, int64_t least, int64_t most) {
  arguments.require(name);
  const int64_t value = arguments.integer(name, least);
  expect_size(fmt::format("parameter '{}'", name), value, least, most);
  return value;
}

}  // namespace attncheck
