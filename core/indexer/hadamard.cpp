#include "core/indexer/hadamard.h"

#include "core/error.h"

namespace attncheck {

HadamardArgs HadamardArgs::read(const Tensors& inputs, const Params& params) {
  HadamardArgs a{Arguments(inputs, params, {"x"}, {}).tensor("x", kOutputTypes, {{"T"}, {"n"}})};
  expect_size("the number of tokens", a.tokens(), 0, limits::kTokens);
  expect_size("the width of x", a.width(), 1, kWidestRow);
  if (!is_power_of_two(a.width())) reject("the width of x is {}, but must be a power of two", a.width());
  return a;
}

}  // namespace attncheck
