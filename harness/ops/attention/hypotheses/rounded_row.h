// One row of attention as a kernel may compute it: in float64, but for the roundings that a scheme names.
#pragma once

#include <memory>
#include <optional>

#include "harness/diagnose/narrow_sum.h"
#include "harness/diagnose/reproduction.h"
#include "reference/attention/head.h"

namespace attncheck {

// What q is multiplied by before it is rounded. Under `root`, q and K each take the root of the scale.
enum class QueryFactor : uint8_t { scale, scale_and_k_descale, one, root };

// Up to the logits and the values.
struct OperandScheme {
  Rounder query;
  QueryFactor query_factor = QueryFactor::scale;
  bool in_base_2 = false;  // that factor holds log2(e) too
  Rounder keys;
  Rounder values;
  bool descales_first = true;  // K and V are rounded after their descales
  double flush_below = 0;      // of the weights too
  Accumulator dot_accumulator;
  Rounder dots;    // before the scale
  Rounder logits;  // after it, and after each later step

  bool operator==(const OperandScheme&) const = default;
};

inline constexpr int64_t kAllKeys = int64_t{1} << 40;

struct Scheme : OperandScheme {
  // A weight is rounded relative to the running maximum, so the order of the tiles matters.
  Rounder weights;
  double weight_scale = 1;
  bool normalizes_first = false;  // the weights are divided by their sum before they are rounded
  bool sums_rounded_weights = false;
  int64_t tile = kAllKeys;
  bool backwards = false;

  Accumulator accumulator;  // of the values
  bool rounds_rescaled = false;
  bool empties = false;  // into fp32, after each tile

  int64_t split = kAllKeys;  // keys in each
  bool splits_once = false;  // the second split takes all the rest
  Rounder partials;
  bool descales_last = false;  // after the partials are rounded
  bool truncates_out = false;

  bool operator==(const Scheme&) const = default;
};

struct RoundedState {
  Numbers out;  // before its own rounding
  double lse = 0;
};

class RoundedRow {
 public:
  RoundedRow(const reference::Head& head, int64_t row);

  RoundedRow with_zero_query() const;

  int64_t keys() const { return std::ssize(seen_->places); }  // that the row sees
  int64_t end() const { return keys() == 0 ? 0 : seen_->places.back() + 1; }
  int64_t width() const { return head_->head_dim_v; }

  RoundedState attend(const Scheme& scheme) const;

  // How many keys share the row's weight, in effect.
  double heavy_keys() const;

  // Calls `visit` with each size of split from `least` to end(), and the output for it. Of the scheme, only
  // the operands and the partials count. That takes the time of about ln(keys) calls of `attend`.
  void for_each_split(const Scheme& scheme, int64_t least,
                      const std::function<void(int64_t, const Numbers&)>& visit) const;

 private:
  struct SeenKeys {
    std::vector<int64_t> places;
    Numbers biases;
    std::vector<float> keys;  // as stored, one after another
    std::vector<float> values;
  };

  struct Operands {
    OperandScheme scheme;
    Numbers logits;
    std::vector<float> values;  // if they are not as stored
    double value_scale = 1;     // what is left of it
  };

  const Operands& operands(const OperandScheme& scheme) const;
  const float* values_of(const Operands& given) const {
    return (given.values.empty() ? seen_->values : given.values).data();
  }
  std::vector<KeyRange> runs(KeyRange within, int64_t origin, int64_t size) const;
  RoundedState attend_split(const Scheme& scheme, KeyRange split, int64_t origin, double known_lse) const;

  const reference::Head* head_;
  double sink_;
  std::vector<float> query_;
  std::shared_ptr<const SeenKeys> seen_;
  mutable std::optional<Operands> last_;  // most schemes of a search share them
};

}  // namespace attncheck
