// Division by a number that is fixed for a launch, as a multiplication: a GPU has no integer divider.
#pragma once

#include <algorithm>
#include <bit>

#include "optimized/gpu/target.h"

namespace attncheck::optimized {

class Divisor {
 public:
  Divisor() = default;

  // With 2^l >= value, the factor exceeds 2^(31+l) / value by at most 1. That adds less than 1 / value to the
  // quotient of a number below 2^31, so its floor stays.
  explicit Divisor(int64_t value)
      : value_(static_cast<uint32_t>(std::max<int64_t>(value, 1))),
        shift_(31 + static_cast<uint32_t>(std::bit_width(value_ - 1))),
        factor_(static_cast<uint32_t>((uint64_t{1} << shift_) / value_ + 1)) {}

  GPU_HOST_DEVICE int value() const { return static_cast<int>(value_); }

  // `number` must not be negative.
  GPU_HOST_DEVICE int quotient(int number) const {
    return static_cast<int>(uint64_t{factor_} * static_cast<uint32_t>(number) >> shift_);
  }
  GPU_HOST_DEVICE int remainder(int number) const { return number - quotient(number) * value(); }

 private:
  uint32_t value_ = 1;
  uint32_t shift_ = 0;
  uint32_t factor_ = 1;
};

}  // namespace attncheck::optimized
