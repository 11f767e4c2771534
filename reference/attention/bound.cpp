#include "reference/attention/bound.h"

#include <algorithm>
#include <cmath>

namespace attncheck::reference {
namespace {

using Eigen::ArrayXd;

// An fp32 addition that truncates is off by up to one unit in the last place, which is 2 eps.
constexpr double kAddition = 2 * kEps;

// Scaling, descales, a change of base, subtracting the maximum and storing a partial LSE: eight roundings.
constexpr double kScalarSteps = 8 * kEps;

// Every further merge stores an LSE, changes its base, and subtracts it again.
constexpr double kMergeSteps = 4 * kEps;

// Rescaling, reduction across lanes, a merge, the descale and the final division.
constexpr double kExtraAdditions = 16;

constexpr int64_t kRun = 16;  // keys read at a time
constexpr size_t kAhead = 4;  // values are read in the order of their logits, which no processor foresees

// What may be lost from operands that the matrix unit flushes to zero. They lie within `slack` of
// `magnitudes`.
template <class Slack>
ArrayXd flushed(const ArrayXd& magnitudes, const Slack& slack, double below) {
  return (magnitudes - slack < below).select(magnitudes + slack, 0.0);
}

RowBound to_bound(const ArrayXd& channels) {
  const ArrayXd safe = channels.isNaN().select(kInfinity, channels);
  return {{safe.begin(), safe.end() - 1}, safe[safe.size() - 1]};
}

// What the keys of a row add up to, channel by channel. Each step is one loop, as it is the verdict's
// hottest.
struct KeySums {
  struct Weight {
    double p, high, lost, gamma;
  };

  ArrayXd error, mean_size, bin, bin_sum, bin_squares;

  // A value's own error counts once itself, and then in all that depends on the value.
  void add(Weight w, const double* v, const double* v_error, const double* o) {
    double *errors = error.data(), *mean_sizes = mean_size.data(), *bins = bin.data();
    const int64_t channels = error.size();
#pragma omp simd
    for (int64_t c = 0; c < channels; ++c) {
      const double size = std::abs(v[c]) + v_error[c];
      const double away = std::abs(v[c] - o[c]) + v_error[c];
      const double reach =
          size > away ? size : away;  // the denominator may or may not use the rounded weight
      mean_sizes[c] += w.p * size;
      errors[c] += w.p * v_error[c] + (w.high - w.p) * away + w.lost * reach +
                   w.gamma * w.high * (size + std::abs(o[c]));
      bins[c] += w.high * reach;
    }
  }

  // Weights with near-equal logits round alike, so a bin counts as one error.
  void close_bin() {
    double *bins = bin.data(), *sums = bin_sum.data(), *squares = bin_squares.data();
    const int64_t channels = bin.size();
#pragma omp simd
    for (int64_t c = 0; c < channels; ++c) {
      sums[c] += bins[c];
      squares[c] += bins[c] * bins[c];
      bins[c] = 0;
    }
  }
};

}  // namespace

// A rounding error is uniform within +-g, so sub-Gaussian with variance g^2/3. Then a sum of independent
// ones passes lambda * sqrt(sum of g^2) with probability at most 2 exp(-3 lambda^2 / 2).
ErrorModel::ErrorModel(const Arithmetic& arithmetic, int64_t elements)
    : arithmetic_(arithmetic),
      lambda_(std::sqrt(2.0 / 3 *
                        std::log(2 * static_cast<double>(std::max<int64_t>(elements, 1)) / kFalseAlarms))) {}

double ErrorModel::narrow_error(double terms) const {
  const auto span = static_cast<double>(arithmetic_.narrow_span);
  return arithmetic_.narrow_step * (span > 0 ? std::min(terms, span) : terms);
}

double ErrorModel::gamma(double terms) const {
  return kAddition * (terms + kExtraAdditions) + narrow_error(terms);
}

ArrayXd ErrorModel::weight_rounding(const ArrayXd& sum, const ArrayXd& squares) const {
  const Rounding& weights = arithmetic_.weights;
  if (weights.biased) return weights.relative * sum;
  return weights.relative * sum.min(lambda_ * squares.sqrt());
}

double ErrorModel::partial_rounding() const {
  return std::pow(1 + arithmetic_.partials.relative, static_cast<double>(arithmetic_.merges)) - 1;
}

// The visible keys and the sink, largest logit first.
std::vector<ErrorModel::Logit> ErrorModel::logits(const Head& head, int64_t row) const {
  const Arithmetic& a = arithmetic_;
  const auto [begin, end] = head.range(row);
  std::vector<double> biases(end - begin);
  head.bias(row, begin, biases);
  ArrayXd q(head.head_dim);
  Matrix run_keys(kRun, head.head_dim);
  ArrayXd k_error = ArrayXd::Zero(head.head_dim);
  head.query(row, q.data());
  const ArrayXd q_size = q.abs();
  const auto terms = static_cast<double>((q != 0).count());  // a zero product is added exactly
  const double scale = std::abs(head.scale);
  const double dot_error =
      (1 + kAddition * terms + narrow_error(terms)) * (1 + a.query.relative) * (1 + a.kv.relative) - 1;
  // Per unit of |k|. A rounded query may hold q alone or scale * q, so its underflow counts at either size.
  const ArrayXd k_weight = scale * (dot_error * q_size + flushed(q_size, 0.0, a.flush_below)) +
                           a.query.absolute * std::max({1.0, scale, std::abs(head.key_scale)});
  const double k_underflow =
      head.key_scale == 0 ? 0 : a.kv.absolute * scale / std::abs(head.key_scale) * q_size.sum();

  std::vector<Logit> found;
  if (head.sink(row) > -kInfinity) found.push_back({-1, head.sink(row), 0});
  KeyRange run{begin, begin};  // visible keys, which are read together
  for (int64_t j = begin; j < end; ++j) {
    if (biases[j - begin] == -kInfinity) continue;
    if (j >= run.end) {
      run = {j, j + 1};
      while (run.end < std::min(end, j + kRun) && biases[run.end - begin] > -kInfinity) ++run.end;
      head.keys(run, run_keys.data());
    }
    const auto k = run_keys.row(j - run.begin).transpose().array();
    double x = head.scale * (q * k).sum();
    double delta = (k_weight * k.abs()).sum() + k_underflow;
    if (head.inexact) {
      head.key_error(j, k_error.data());
      delta += ((scale * q_size + k_weight) * k_error).sum();
    }
    if (a.flush_below > 0) delta += scale * (q_size * flushed(k.abs(), k_error, a.flush_below)).sum();
    if (const double cap = head.softcap; cap > 0) {
      delta += kScalarSteps * std::abs(x);
      const double steepest = std::pow(std::cosh(std::max(0.0, std::abs(x) - delta) / cap), -2);
      x = cap * std::tanh(x / cap);
      delta = std::min(steepest * delta, 2 * cap);
      delta += a.tanh_error * (std::abs(x) + delta) + kScalarSteps * cap;
    }
    const double magnitude = std::abs(x) + head.bias_magnitude(row, j);
    x += biases[j - begin];
    found.push_back({j, x, delta + kScalarSteps * (magnitude - std::abs(x))});
  }
  std::sort(found.begin(), found.end(),
            [](const Logit& left, const Logit& right) { return left.x > right.x; });
  const auto merges = static_cast<double>(a.merges);
  for (Logit& logit : found) {
    logit.delta += (kScalarSteps + (merges - 1) * kMergeSteps) * (std::abs(logit.x) + std::abs(found[0].x)) +
                   merges * a.exp_error;
  }
  return found;
}

// The LSE is judged as one more channel, with v = 1 and o = 0.
RowBound ErrorModel::bound(const Head& head, int64_t row, const double* out, double lse) const {
  const Arithmetic& a = arithmetic_;
  const int64_t width = head.head_dim_v;
  const std::vector<Logit> keys = logits(head, row);
  const ArrayXd zeros = ArrayXd::Zero(width + 1);
  if (keys.empty()) return to_bound(zeros);

  const auto count = static_cast<double>(keys.size());
  if (keys.size() == 1 && keys[0].key < 0) {  // the sink alone: out is exactly 0, and the LSE is its logit
    const double relative = a.weights.relative + gamma(count);
    return {std::vector<double>(width),
            keys[0].delta + relative / (1 - relative) + kScalarSteps * std::abs(lse)};
  }
  double heaviest = 0;
  for (const Logit& key : keys) heaviest = std::max(heaviest, std::exp(key.x - lse + key.delta));
  const auto bin_of = [&](size_t i) { return std::floor((keys[0].x - keys[i].x) / a.weights.relative); };

  ArrayXd o = zeros;
  std::copy_n(out, width, o.data());
  ArrayXd v = zeros, v_error = zeros;
  KeySums sums{zeros, zeros, zeros, zeros, zeros};
  ArrayXd& error = sums.error;
  double least_total = 0;
  for (size_t i = 0; i < keys.size(); ++i) {
    const double p = std::exp(keys[i].x - lse);
    const double high = std::exp(keys[i].x - lse + keys[i].delta);
    const double low = std::exp(keys[i].x - lse - keys[i].delta);
    const double lost = std::min(high, a.weights.absolute * heaviest);
    least_total += std::max(0.0, (1 - a.weights.relative - gamma(count)) * low - lost);

    if (i + kAhead < keys.size() && keys[i + kAhead].key >= 0) head.prefetch_value(keys[i + kAhead].key);
    if (keys[i].key < 0) {
      v = v_error = zeros;
    } else {
      head.value(keys[i].key, v.data());
      if (head.inexact) head.value_error(keys[i].key, v_error.data());
    }
    v[width] = 0;
    if (a.flush_below > 0)
      error += high * std::abs(head.value_scale) * flushed(v.abs(), v_error, a.flush_below);
    if (head.value_scale != 1) {
      v *= head.value_scale;
      v_error *= std::abs(head.value_scale);
    }
    v[width] = 1;
    if (a.kv.relative > 0 || a.kv.absolute > 0)
      error.head(width) += high * (a.kv.relative * (v.abs() + v_error).head(width) + a.kv.absolute);
    sums.add({p, high, lost, gamma(count)}, v.data(), v_error.data(), o.data());
    if (i + 1 == keys.size() || bin_of(i + 1) != bin_of(i)) sums.close_bin();
  }
  error += weight_rounding(sums.bin_sum, sums.bin_squares);
  error.head(width) += count * (a.value_accumulator.relative * sums.mean_size.head(width) +
                                a.value_accumulator.absolute * heaviest * std::abs(head.value_scale));
  error /= least_total;
  error.head(width) += partial_rounding() * (sums.mean_size + error).head(width) +
                       (static_cast<double>(a.merges) * a.partials.absolute + count * kTiniest) *
                           std::max(1.0, std::abs(head.value_scale));
  error[width] += kScalarSteps * std::abs(lse);
  return to_bound(error);
}

// Drops terms of bound(), and replaces others by less: high by p, reach by |v|, bins by single keys, and the
// least total by 1.
RowBound ErrorModel::least(const SolvedRows& solved, int64_t r) const {
  const int64_t width = solved.out.cols();
  ArrayXd size = ArrayXd::Zero(width + 1);
  if (solved.lse[r] == -kInfinity) return to_bound(size);
  ArrayXd squares(width + 1);
  size << solved.magnitudes.row(r).transpose().array(), 1.0;
  squares << solved.squares.row(r).transpose().array(), solved.weight_squares[r];

  const double summing = gamma(solved.keys[r]);
  ArrayXd error = summing * size + weight_rounding(size, squares);
  error.head(width) += summing * solved.out.row(r).transpose().array().abs() +
                       (arithmetic_.kv.relative + partial_rounding()) * size.head(width);
  error[width] += arithmetic_.exp_error + kScalarSteps * (std::abs(solved.top[r]) + std::abs(solved.lse[r]));
  return to_bound(error);
}

}  // namespace attncheck::reference
