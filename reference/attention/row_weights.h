// The softmax weights of one row, how far each can be off, and which of them are likely to err alike.
// Step 2 of docs/internals/verdict.md describes them. None of this depends on the values.
#pragma once

#include <optional>
#include <vector>

#include "reference/attention/logit_errors.h"

namespace attncheck::reference {

// One key's weight, and the most that each kind of error can change it.
struct Weight {
  double p;
  double high;             // with the whole error of its logit
  double smooth;           // by errors that vary with the logit, or at random
  double operand;          // by the rounding of its key
  double fixed;            // by errors of which nothing is assumed
  double rounding;         // by its own rounding, or its underflow
  double aligned;          // `high`, as a matrix unit sees its exponent
  double scaled_rounding;  // by the rounding of its product with its value's scale, if a kernel may form that
};

// The keys in some order, cut into bins.
struct Bins {
  enum class After : uint8_t { tie, next_key, next_bin };  // a tie: the next key has the very same logit
  struct Entry {
    int32_t rank;
    After after;
  };
  std::vector<Entry> entries;
};

// The keys by the logarithm of the number that a kernel rounds: their weight, or a multiple of it.
struct RoundingBins {
  Bins coarse;               // 1/8 wide
  Bins fine;                 // within each, the numbers round alike
  Bins fine_by_position;     // the same bins, each in the order of its keys
  bool some_vanish = false;  // the last fine bin holds numbers that may round to 0
};

// What a narrow accumulator can lose of the sum of the weights. A kernel that declares the blocks of its
// matrix instruction uses that for the two products only.
inline double narrow_error_of_total(const Arithmetic& a, double keys) {
  return a.narrow_block > 1 ? 0 : a.narrow_error(keys);
}

struct RowWeights {
  RowWeights(const RowLogits& logits, double lse, const Arithmetic& arithmetic);

  std::vector<Weight> keys;            // in the order of `logits`
  std::vector<int32_t> by_logit;       // their indices by rank, the largest logit first
  std::vector<Weight> ranked;          // the keys in that order
  RoundingBins bins;                   // by logit
  std::optional<RoundingBins> scaled;  // by a weight times its value's scale, if a kernel may round that

  double heaviest = 0;
  double underflow = 0;  // the most that a weight below the normal range can err, as a share of the heaviest
  double least_total = 0;  // of the weights as a kernel rounds and adds them
  double largest_delta = 0;
  double repeats = 0;  // the root of the sum of the squared sizes of the groups of equal logits
};

}  // namespace attncheck::reference
