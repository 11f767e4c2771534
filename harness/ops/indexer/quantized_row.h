// A key, or a head of q, as it may be just before it becomes codes. docs/internals/bounds/indexer.md derives
// the intervals.
#pragma once

#include <algorithm>
#include <vector>

#include "core/indexer/indexer.h"
#include "harness/types/verdict.h"
#include "reference/arithmetic.h"

namespace attncheck {

struct Interval {
  double low = 0;
  double high = 0;

  bool holds(double value) const { return low <= value && value <= high; }
  double centre() const { return (low + high) / 2; }
  double radius() const { return (high - low) / 2; }
  double magnitude() const { return std::max(-low, high); }

  Interval times(Interval factor) const;  // with a factor that is not negative, in fp32
};

class QuantizedRow {
 public:
  // `value` and `bound` are the projection's. The scale follows `args.scaling`.
  QuantizedRow(const IndexerArgs& args, const Tensor& value, const Tensor& bound,
               const reference::Rounding& to_bf16);

  Interval scale() const { return scale_; }

  // With no floor, a row that may be all zeros can have any scale, until the kernel shows that it is not.
  bool has_any_scale() const { return any_scale_; }

  // Each checks what the kernel wrote, and narrows the scale by it. The scale must come first, if it is
  // given.
  Verdict take_scale(float given);
  Verdict take_codes(const std::vector<double>& codes);

  // Whether zeros would pass as codes, though they are not the answer.
  bool is_undecided() const;

  Interval dequantized(int64_t i) const;  // what code i times the scale may be

  // The last roundings, from the projection's number i to its code, in the number's units.
  double rounding(int64_t i) const { return bf16_rounding(i) + code_rounding(i); }
  double rounding_bias() const;  // the Euclidean norm of their means

 private:
  void find_scale();
  Verdict judge_codes(const std::vector<double>& codes, Interval scale) const;
  double bf16_rounding(int64_t i) const;
  double code_rounding(int64_t i) const;
  double least_code_rounding() const;
  double top() const { return args_.is_quantized() ? args_.scaling.top : kInfinity; }
  double code_of(double x) const { return decode(format_, encode(format_, std::clamp(x, -top(), top()))); }

  const IndexerArgs& args_;
  Format format_;
  reference::Rounding to_code_;
  reference::Rounding to_bf16_;
  std::vector<Interval> numbers_;
  Interval scale_{1, 1};
  bool any_scale_ = false;
};

}  // namespace attncheck
