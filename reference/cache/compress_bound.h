// The error that a kernel's arithmetic may give an entry of `compress_kv`.
// docs/internals/bounds/compressed.md derives it.
#pragma once

#include "core/cache/compress_kv.h"
#include "reference/arithmetic.h"

namespace attncheck::reference {

struct CompressArithmetic {
  Rounding step;     // of the results of steps 3 to 6, and of their parts
  Rounding last;     // of the finished entry, beside the rounding of its store. A transform ignores it
  Rounding weights;  // of the softmax's weights, and of their products with x
  double exp_error = 0;
};

// Both bounds are on a kernel's entry before its last rounding.
struct BoundedEntry {
  std::vector<double> value;
  std::vector<double> bound;  // on the error of each number
  double radius = 0;  // on the Euclidean norm of the errors, which says more after a Hadamard transform
};

// `stored` is the result of with_new_states.
BoundedEntry bounded_entry(const CompressKvArgs& stored, const CompressKvArgs::Token& closing,
                           const CompressArithmetic& arithmetic);

}  // namespace attncheck::reference
