// The numbers in a stored case. They are part of the baseline format: every committed baseline depends on
// these bits, so nothing here may ever change, and nothing here may use the generators' code.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "core/tensor.h"
#include "core/text.h"

namespace attncheck::baseline {

// 64 random bits for each key and position. Chained, it is also the format's hash.
uint64_t mix(uint64_t key, uint64_t position);
uint64_t hash_of(std::string_view bytes, uint64_t key = 0);

// How a run of elements in each row of a tensor is filled.
struct Filling {
  enum class Kind : uint8_t {
    normal,        // nearly normal numbers, about 2^exponent in size
    choice,        // each is one of `choices`
    distribution,  // positive numbers that add up to 1
    bytes          // any bits
  };
  static inline const Names kKindNames{"normal", "choice", "distribution", "bytes"};

  Kind kind = Kind::normal;
  DType dtype = DType::f32;  // of the elements, which a tensor of bytes may hold
  int64_t count = 0;
  int64_t exponent = 0;
  int64_t hidden = 0;            // of 256 normal numbers, how many are -inf instead
  std::vector<int64_t> choices;  // as bits
};

// The fillings take up each row of the compact tensor, one after another.
void fill(const Tensor& tensor, const std::vector<Filling>& fillings, uint64_t key);

// The numbers below `count`, in a random order.
std::vector<int64_t> shuffled(int64_t count, uint64_t key);

}  // namespace attncheck::baseline
