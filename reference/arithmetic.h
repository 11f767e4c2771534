// A kernel's declared arithmetic, as the numbers that the bounds use. docs/internals/verdict.md derives them.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace attncheck::reference {

inline constexpr double kEps = 0x1p-24;       // fp32's unit roundoff
inline constexpr double kTiniest = 0x1p-126;  // fp32 may flush anything smaller
inline constexpr double kFalseAlarms = 1e-9;  // the chance that a right kernel fails one case

// An fp32 addition that truncates is off by up to one unit in the last place, which is 2 eps.
inline constexpr double kAddition = 2 * kEps;

// Rescaling, reduction across lanes, a merge, the descale and the final division.
inline constexpr double kExtraAdditions = 16;

inline constexpr int64_t kQueryBlock = 32;  // numbers that share a scale in q8_0

// Rounding x changes it by at most max(relative * |x|, absolute). The default is no rounding.
struct Rounding {
  double relative = 0;
  double absolute = 0;
  bool biased = false;  // truncation: the errors do not cancel

  bool rounds() const { return relative > 0; }

  // Half a unit in the last place of `value`, or a whole one under truncation.
  double at(double value) const {
    const auto power_of_two = std::bit_cast<double>(std::bit_cast<uint64_t>(value) & uint64_t{0x7ff} << 52U);
    return std::max(relative * power_of_two, absolute);
  }
};

// What a kernel multiplies an ALiBi slope by. Softmax drops a row's constant, so a position serves as well as
// a distance, but its larger product is rounded more coarsely.
enum class AlibiFactor : uint8_t { position, distance };

struct Arithmetic {
  Rounding query;     // scale * q, if it is rounded again
  Rounding kv;        // K and V after their descales, if they are rounded again
  Rounding weights;   // before the product with V
  Rounding partials;  // outputs of splits, at each merge
  Rounding states;    // outputs of whole passes, as in a cascade
  Rounding out;
  Rounding value_accumulator;  // the running sum of p v, at each addition, if it is kept in 16 bits
  double query_step = 0;       // a query in blocks: a number's further error, relative to its block's largest
  int64_t merges = 1;          // how often a value may pass through a merge
  int64_t pass_merges = 0;     // and through how many more, of whole passes
  int64_t pass_stores = 0;     // how often it may be rounded to `states`
  double exp_error = 0;        // relative
  double tanh_error = 0;       // relative
  double flush_below = 0;      // matrix operands smaller than this may count as 0
  double least_normal = 0;     // a matrix unit aligns a smaller nonzero operand as if it were this large
  double narrow_step = 0;      // relative error of one addition in an accumulator narrower than fp32
  int64_t narrow_span = 0;     // additions before that accumulator is emptied into fp32; 0 is never
  int64_t narrow_block = 1;    // products that it adds in one step

  // What a narrow accumulator adds to gamma.
  double narrow_error(double terms) const {
    return narrow_step * (narrow_span > 0 ? std::min(terms, static_cast<double>(narrow_span)) : terms);
  }

  // The error of a sum of products in the matrix unit, relative to the sum of their magnitudes.
  double gamma(double terms) const { return kAddition * (terms + kExtraAdditions) + narrow_error(terms); }
};

}  // namespace attncheck::reference
