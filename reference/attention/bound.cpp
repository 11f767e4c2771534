#include "reference/attention/bound.h"

#include <algorithm>
#include <cmath>

#include "reference/attention/numerator.h"

namespace attncheck::reference {
namespace {

// What the roundings after the weights multiply an error by.
double growth(const Arithmetic& a) {
  return (1 + a.kv.relative) * (1 + compounded(a.partials, a.merges)) *
         (1 + compounded(a.states, a.pass_stores));
}

// Whatever its logits, a kernel's output is a mean of its values and 0, times a factor below this. An
// addition cannot err by more than it adds, and nor can a rounding by more than the weight.
double widening(const Arithmetic& a, double keys, double underflow) {
  return (1 + a.weights.relative + std::min(1.0, keys * underflow)) * (1 + std::min(1.0, 4 * a.gamma(keys))) *
         (1 + std::min(1.0, value_accumulation(a, keys))) * growth(a);
}

// With errors this large in every logit, the weights can be anything, and only the values limit the output.
constexpr double kLostLogits = 20;

// What numerator_errors() gives for such a row, at a small part of its cost.
std::vector<ChannelError> ranges_alone(const Head& head, const RowLogits& logits,
                                       std::span<const int64_t> channels) {
  Eigen::ArrayXd value(head.head_dim_v);
  Eigen::ArrayXd lowest = Eigen::ArrayXd::Zero(head.head_dim_v);
  Eigen::ArrayXd highest = lowest;
  for (const Logit& logit : logits.keys) {
    if (logit.key < 0) continue;
    head.value(logit.key, value.data());
    lowest = lowest.min(head.value_scale * value);
    highest = highest.max(head.value_scale * value);
  }
  std::vector<ChannelError> errors;
  for (const int64_t c : channels) errors.push_back({kInfinity, ErrorSource::logits, lowest[c], highest[c]});
  errors.push_back({kInfinity, ErrorSource::logits, 0, 1});
  return errors;
}

// `keys` are in their own order, after the sink.
std::vector<Logit> reordered(const std::vector<Logit>& keys, const std::vector<KeyRange>& runs) {
  const auto from = [&](int64_t key) { return std::ranges::lower_bound(keys, key, {}, &Logit::key); };
  std::vector<Logit> listed(keys.begin(), from(0));
  for (const KeyRange run : runs) listed.insert(listed.end(), from(run.begin), from(run.end));
  return listed;
}

}  // namespace

// A rounding error is uniform within +-g, so sub-Gaussian with variance g^2/3. Then a sum of independent
// ones passes lambda * sqrt(sum of g^2) with probability at most 2 exp(-3 lambda^2 / 2).
ErrorModel::ErrorModel(const Arithmetic& arithmetic, int64_t elements)
    : arithmetic_(arithmetic),
      lambda_(std::sqrt(2.0 / 3 *
                        std::log(2 * static_cast<double>(std::max<int64_t>(elements, 1)) / kFalseAlarms))) {}

RowBound ErrorModel::bound(const Head& head, int64_t row, const double* out, double lse,
                           std::span<const int64_t> channels) const {
  RowLogits logits = logits_with_errors(head, row, arithmetic_);
  RowBound bound = bound_in_order(head, logits, out, lse, channels);
  const std::vector<KeyRange> order = head.other_order(row);
  if (order.empty()) return bound;
  logits.keys = reordered(logits.keys, order);
  const RowBound other = bound_in_order(head, logits, out, lse, channels);
  for (size_t i = 0; i < channels.size(); ++i)
    bound.out[i] = {std::max(bound.out[i].below, other.out[i].below),
                    std::max(bound.out[i].above, other.out[i].above)};
  bound.lse = std::max(bound.lse, other.lse);
  return bound;
}

RowBound ErrorModel::bound_in_order(const Head& head, const RowLogits& logits, const double* out, double lse,
                                    std::span<const int64_t> channels) const {
  const Arithmetic& a = arithmetic_;
  const int64_t count = std::ssize(logits.keys);
  const auto n = static_cast<double>(count);
  RowBound bound{.out = std::vector<ElementBound>(channels.size()), .keys = count};
  if (count == 0) return bound;
  if (count == 1 && logits.keys[0].key < 0) {  // the sink alone: out is exactly 0, and the LSE is its logit
    const double relative = a.weights.relative + a.gamma(n);
    bound.lse = logits.keys[0].delta() + relative / (1 - relative) + kScalarSteps * std::abs(lse);
    return bound;
  }

  const RowWeights weights(logits, lse, a);
  const std::vector<ChannelError> errors =
      head.has_bias && logits.run_error > kLostLogits
          ? ranges_alone(head, logits, channels)
          : numerator_errors({head, a, logits, weights, out, lambda_}, channels);
  const double unit = std::max(1.0, std::abs(head.value_scale));
  const double underflow = unit * (static_cast<double>(a.merges) * a.partials.absolute +
                                   static_cast<double>(a.pass_stores) * a.states.absolute +
                                   (n + static_cast<double>(logits.weightless)) * kTiniest);
  const double underflow_of_values = a.kv.absolute + unit * 2 * n * a.value_accumulator.absolute;
  const double grown = growth(a);
  const double widened = widening(a, n, weights.underflow);
  // fmin passes over a NaN, which is what overflowing weights leave.
  for (size_t i = 0; i < channels.size(); ++i) {
    const ChannelError& e = errors[i];
    const double o = out[channels[i]];
    const double error = e.numerator / weights.least_total * grown + underflow;
    const double slack = (widened - 1) * std::max(e.highest, -e.lowest) + underflow + underflow_of_values;
    bound.out[i] = {std::fmin(error, o - e.lowest + slack), std::fmin(error, e.highest - o + slack)};
  }
  // Whatever else it loses, a kernel's sum holds its largest weight.
  const double most = weights.largest_delta + (lse - logits.top) + std::log(2 * widened);
  bound.lse = std::fmin(errors.back().numerator / weights.least_total, most) + kScalarSteps * std::abs(lse);
  bound.largest = errors[0].largest;
  return bound;
}

// Drops terms of bound(), and replaces others by less: each weight by p, bins and runs by single keys, a
// range by |o|, a mean partial sum by |o|/2, and the least total by 1.
void ErrorModel::least(const SolvedRows& solved, int64_t r, const State& allowance, int64_t row) const {
  if (solved.lse[r] == -kInfinity) return;
  const Arithmetic& a = arithmetic_;
  const double n = solved.keys[r];
  const double partials = compounded(a.partials, a.merges);
  // Larger errors could reach the limits that the values set.
  const double logit_error = std::min(0.25, a.exp_error + kScalarSteps * std::abs(solved.top[r]));
  const double on_sizes = kAddition * unsigned_additions(std::sqrt(n));
  const double of_total = kAddition * n + narrow_error_of_total(a, n);
  const double of_sum =
      kAddition * (n - std::sqrt(n) / 2) +
      a.narrow_error(n) / (a.narrow_block > 1 ? 2 * static_cast<double>(a.narrow_block) : 1);
  const double on_sums = std::min(0.5, of_total + of_sum);
  const double weight_norm = std::sqrt(solved.weight_squares[r]);

  const auto o = solved.out.row(r).array().abs();
  const auto size = solved.magnitudes.row(r).array();
  const Eigen::Array<double, 1, Eigen::Dynamic> norm = solved.squares.row(r).array().sqrt();
  const auto spread = size.min(lambda_ * norm);
  const auto away = (size - o).abs().min(lambda_ * (norm - o * weight_norm).abs());
  const double roundings = std::hypot(a.weights.relative, a.kv.relative, partials);
  Eigen::Map<Eigen::Array<double, 1, Eigen::Dynamic>>(allowance.out_row(row), o.size()) =
      ((roundings * spread).square() + (logit_error * away).square()).sqrt() + on_sums * o + on_sizes * size +
      compounded(a.states, a.pass_stores) * o;
  allowance.lse_row(row) =
      std::hypot(a.weights.relative * std::min(1.0, lambda_ * weight_norm), logit_error) +
      std::min(0.125, of_total) + kScalarSteps * std::abs(solved.lse[r]);
}

}  // namespace attncheck::reference
