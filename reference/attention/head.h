// What every attention path comes down to: some query rows against one set of keys and values.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "core/attention/logit_params.h"
#include "core/attention/request.h"

namespace attncheck::reference {

// Models hide a key with a finite bias of -10^4 or less. No bias that is meant to weigh a key comes near
// this.
inline constexpr double kHidingBias = -1000;

class Head : public LogitParams {
 public:
  int64_t request = 0;  // a verdict must be able to fail each request
  int64_t rows = 0;
  int64_t head_dim = 0;
  int64_t head_dim_v = 0;
  double scale = 1;      // of q.k, the query's and the keys' descales included
  double key_scale = 1;  // the keys' share of that
  double value_scale = 1;
  bool inexact = false;  // a kernel computes its keys and values, and so need not hold these very numbers
  int64_t channels_per_error =
      1;  // neighbouring channels of such a key that can err alike, by sharing a scale
  bool interleaves_passes = false;  // a kernel's passes take keys in turns, as pass_of() says
  bool has_bias = false;            // bias() includes the input of that name
  bool has_codes = false;           // keys and values are codes times scales, which a kernel may keep apart
  bool scales_weights = false;      // it may multiply a weight by value_unit() before it rounds that
  int64_t rows_alike = 0;  // if not 0, the rows come in groups of this many, each with its own runs()

  virtual ~Head() = default;

  // Stored values, without their descales.
  virtual void query(int64_t row, double* values) const = 0;
  virtual void key(int64_t j, double* values) const = 0;
  virtual void value(int64_t j, double* values) const = 0;

  // The same for a run of keys, one after another. A head that can do better than one by one overrides these.
  virtual void keys(KeyRange run, double* numbers) const {
    for (int64_t j = run.begin; j < run.end; ++j) key(j, numbers + (j - run.begin) * head_dim);
  }
  virtual void values(KeyRange run, double* numbers) const {
    for (int64_t j = run.begin; j < run.end; ++j) value(j, numbers + (j - run.begin) * head_dim_v);
  }

  // If `inexact`: how far each of a kernel's numbers may be from those.
  virtual void key_error(int64_t /*j*/, double* /*errors*/) const {}
  virtual void value_error(int64_t /*j*/, double* /*errors*/) const {}

  // The part of that which is known with its sign: a kernel's value may or may not have moved by this.
  virtual void value_drift(int64_t /*j*/, double* drifts) const { std::fill_n(drifts, head_dim_v, 0.0); }

  // If `has_codes`: the largest magnitude among the scales of a key, or of a value.
  virtual double key_unit(int64_t /*j*/) const { return 1; }
  virtual double value_unit(int64_t /*j*/) const { return 1; }

  virtual int64_t pass_of(int64_t /*j*/) const { return 0; }

  // The row sees no key outside this range.
  virtual KeyRange range(int64_t row) const = 0;

  // Nor outside these, which are in order.
  virtual std::vector<KeyRange> runs(int64_t row) const { return {range(row)}; }

  // The same keys in another order in which a kernel may take them. Empty if there is none.
  virtual std::vector<KeyRange> other_order(int64_t /*row*/) const { return {}; }

  // Whether every row is known to see all of its runs, with a bias of 0.
  virtual bool is_plain() const { return false; }

  // What is added to the logits of keys first, first + 1, ...: -inf for a key that the row does not see.
  virtual void bias(int64_t row, int64_t first, std::span<double> biases) const = 0;

  // The largest magnitude that a kernel meets while it computes that bias.
  virtual double bias_magnitude(int64_t row, int64_t j) const = 0;

  virtual double sink(int64_t row) const = 0;  // -inf if there is none

  // Where the row goes in the output, as token * H + head.
  virtual int64_t output_row(int64_t row) const = 0;
};

// An FP8 output holds out / scale, clamped.
struct ScaledOutput {
  double scale = 1;
  double limit = kInfinity;

  double of(double out) const { return std::clamp(out / scale, -limit, limit); }
};

struct Problem {
  int64_t tokens = 0;
  int64_t heads = 0;
  int64_t head_dim_v = 0;
  std::vector<std::shared_ptr<const Head>> parts;  // a row that none of them writes is padding
  const char* unit = "request";                    // what Head::request counts
  DenseAxes axes;
  std::optional<ScaledOutput> scaled_output;
};

}  // namespace attncheck::reference
