// Verdicts on outputs whose elements are judged one by one: bit for bit, or each within its own bound.
#pragma once

#include <cmath>
#include <span>
#include <string_view>

#include "core/tensor.h"
#include "harness/types/verdict.h"
#include "reference/arithmetic.h"

namespace attncheck {

// Holds each tensor of `expected` to the one of that name in `actual`.
Verdict judge_exact(const Tensors& expected, const Tensors& actual);

// `expected` and `bound` are float64, of the shape of `actual`. The bound is on the value before its last
// rounding, and is NaN where an element is not judged.
//
// The verdict is weak if zeros would pass for some request whose answer does not round to zeros. Each index
// of axis 0 is a request, unless `request_rows` is given: request b then has the rows from request_rows[b] up
// to request_rows[b + 1].
Verdict judge_within(std::string_view name, const Tensor& actual, const Tensor& expected, const Tensor& bound,
                     const reference::Rounding& rounding, std::span<const int64_t> request_rows = {});

// The verdict on two parts of a result: the first failure, else the first that is weak, else a pass.
Verdict both(const Verdict& first, const Verdict& second);

// The part of `bound` that an element's error takes, beyond its rounding to a type that ends at `limit`.
inline double share_of_bound(double actual, double expected, double bound,
                             const reference::Rounding& rounding, double limit) {
  if (std::isnan(actual)) return kInfinity;
  if (std::isinf(actual)) {  // right only if the result can overflow the output's type
    return std::copysign(1.0, actual) * expected + bound > limit && bound < kInfinity ? 0 : kInfinity;
  }
  const double excess = std::abs(actual - expected) - rounding.at(actual);
  return excess <= 0 ? 0 : excess / bound;
}

// Puts `place` in front of the detail, if the verdict is a failure.
Verdict located(const std::string& place, Verdict verdict);

// How a number that is not the expected one has failed.
FailureKind kind_of_wrong_number(double actual, bool unwritten = false, double expected = 0);

// The failure "out[1,2] is 3, expected 4 ± 0.1". `wanted`, if given, stands in place of "4 ± 0.1".
// `shown` is the index that the message gives, if that is not `index`.
Verdict wrong_element(std::string_view name, const Tensor& actual, const Shape& index, double expected,
                      double allowed, std::string_view wanted = {}, const Shape& shown = {});

}  // namespace attncheck
