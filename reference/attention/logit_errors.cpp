#include "reference/attention/logit_errors.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "reference/product.h"

namespace attncheck::reference {
namespace {

using Eigen::ArrayXd;

// Every further merge stores an LSE, changes its base, and subtracts it again.
constexpr double kMergeSteps = 4 * kEps;

constexpr double kTanhCurvature = 0.77;  // the largest |tanh''| is 4 / (3 sqrt 3)

// A weight of e^-200 is 0 in fp32, and even times the largest value it is below 2^-126.
constexpr double kWeightless = 200;

constexpr int64_t kRun = 16;  // keys read at a time

// The errors of scale * q.k for one query, key after key.
class DotErrors {
 public:
  DotErrors(const Head& head, int64_t row, const Arithmetic& arithmetic)
      : head_(head), a_(arithmetic), q_(head.head_dim), k_error_(ArrayXd::Zero(head.head_dim)) {
    head.query(row, q_.data());
    const double scale = std::abs(head.scale);
    terms_ = static_cast<double>((q_ != 0).count());  // a zero product is added exactly
    q_size_ = scale * q_.abs();
    q_aligned_ = (q_ == 0).select(0.0, scale * q_.abs().max(a_.least_normal));
    q_flushed_ = (q_.abs() < a_.flush_below).select(q_size_, 0.0);
    // A rounded query may hold q alone or scale * q, so its underflow counts at either size.
    q_error_ =
        a_.query.relative * q_size_ + a_.query.absolute * std::max({1.0, scale, std::abs(head.key_scale)});
    for (int64_t d = 0; a_.query_step > 0 && d < head.head_dim; d += kQueryBlock) {
      const int64_t width = std::min(kQueryBlock, head.head_dim - d);
      q_error_.segment(d, width) += a_.query_step * q_size_.segment(d, width).maxCoeff();
    }
    if (head.key_scale != 0) k_underflow_ = a_.kv.absolute / std::abs(head.key_scale) * q_size_.sum();
  }

  const ArrayXd& query_errors() const { return q_error_; }

  Logit of(int64_t j, const Eigen::Map<const ArrayXd>& k) {
    Logit logit{.key = j, .x = head_.scale * (q_ * k).sum(), .underflow = k_underflow_, .slope = 1};
    const bool rounds_keys = head_.inexact || a_.kv.rounds();
    const double size = rounds_keys || a_.narrow_step > 0 ? (q_size_ * k.abs()).sum() : 0;
    if (a_.query.rounds()) {
      logit.query = (q_error_ * k.abs()).sum();
      logit.scaling = a_.query.relative * std::abs(logit.x);
    }
    if (rounds_keys) add_key_rounding(logit, k, size);
    if (a_.flush_below > 0) {
      logit.underflow += (k.abs() - k_error_ < a_.flush_below)
                             .select(q_size_, q_flushed_)
                             .matrix()
                             .dot((k.abs() + k_error_).matrix());
    }
    // An operand may be the key or its code.
    least_key_ = a_.least_normal * (head_.has_codes ? std::max(1.0, head_.key_unit(j)) : 1);
    const double aligned = (q_aligned_ * k.abs().max(least_key_)).sum() + logit.query + logit.operand;
    // No partial sum exceeds both the positive and the negative products, and the smaller of those is this.
    const double cancelled = std::max(0.0, size - std::abs(logit.x)) / 2;
    const double narrow = a_.narrow_error(terms_) * (aligned - cancelled);
    logit.arithmetic =
        kAddition * (terms_ + (head_.has_codes ? 1 : 0)) * aligned +
        (narrow > 0 && a_.narrow_block > 1 ? std::min(narrow, lost_in_blocks(logit, k, narrow)) : narrow);
    return logit;
  }

 private:
  // A step cuts its products and the accumulator toward zero, below the largest of them, and then cuts their
  // sum. Cuts of opposite signs cancel. The accumulator holds whole blocks, and an error of at most `narrow`.
  double lost_in_blocks(const Logit& logit, const Eigen::Map<const ArrayXd>& k, double narrow) {
    products_ = head_.scale * q_ * k;
    double sums = 0;
    double cuts = 0;
    for (int64_t d = 0; d < head_.head_dim; d += a_.narrow_block) {
      const auto block = products_.segment(d, std::min(a_.narrow_block, head_.head_dim - d));
      sums += std::abs(block.sum());
      // A computed key may have either sign.
      const auto alike = head_.inexact ? block.size() : std::max((block > 0).count(), (block < 0).count());
      cuts += static_cast<double>(alike + 2);
    }
    const double partial = (sums + std::abs(logit.x)) / 2;
    const double product = (q_aligned_ * k.abs().max(least_key_)).maxCoeff();
    return a_.narrow_step * cuts * (std::max(partial, product) + logit.delta() + narrow);
  }

  void add_key_rounding(Logit& logit, const Eigen::Map<const ArrayXd>& k, double size) {
    if (head_.inexact) head_.key_error(logit.key, k_error_.data());
    const auto rounded = a_.kv.relative * (k.abs() + k_error_);
    logit.operand = ((q_size_ + q_error_) * (k_error_ + rounded)).sum();
    // A computed error may be at its limit, so it has three times the variance of a rounding.
    products_ = (q_size_ + q_error_) * (std::numbers::sqrt3 * k_error_ + rounded);
    const int64_t width = head_.channels_per_error;
    double squares = width == 1 ? products_.square().sum() : 0;
    for (int64_t d = 0; width > 1 && d < head_.head_dim; d += width)
      squares += std::pow(products_.segment(d, std::min(width, head_.head_dim - d)).sum(), 2);
    logit.operand_norm = std::sqrt(squares);
    if (size > 0) logit.scaling += logit.operand / size * std::abs(logit.x);
  }

  const Head& head_;
  const Arithmetic& a_;
  ArrayXd q_, k_error_, products_;
  ArrayXd q_size_, q_aligned_, q_flushed_, q_error_;  // each times |scale|
  double terms_ = 0;
  double k_underflow_ = 0;
  double least_key_ = 0;  // a matrix unit aligns a smaller number of the present key as if it were this large
};

void apply_softcap(Logit& logit, double cap, double tanh_error) {
  logit.arithmetic += kScalarSteps * std::abs(logit.x);
  const double delta = logit.delta();
  const double steepest = std::pow(std::cosh(std::max(0.0, std::abs(logit.x) - delta) / cap), -2);
  const double factor = std::min(steepest, 2 * cap / delta);
  for (double* part : {&logit.arithmetic, &logit.query, &logit.operand, &logit.underflow, &logit.operand_norm,
                       &logit.scaling})
    *part *= factor;
  const double tanh = std::tanh(logit.x / cap);
  logit.x = cap * tanh;
  logit.slope = 1 - tanh * tanh;
  logit.slope_error = std::min(1.0, kTanhCurvature * delta / cap);
  logit.arithmetic += tanh_error * (std::abs(logit.x) + logit.delta()) + kScalarSteps * cap;
}

// Adding a weight of 0 is exact, so such a key costs as little as a masked one. `biases` starts at key
// `first`.
void drop_weightless(RowLogits& logits, const std::vector<double>& biases, int64_t first) {
  double least_top = -kInfinity;
  for (const Logit& logit : logits.keys) least_top = std::max(least_top, logit.x - logit.delta());
  logits.weightless = static_cast<int64_t>(std::erase_if(logits.keys, [&](const Logit& logit) {
    return logit.key >= 0 && biases[logit.key - first] <= kHidingBias &&
           logit.x + logit.delta() < least_top - kWeightless;
  }));
}

}  // namespace

RowLogits logits_with_errors(const Head& head, int64_t row, const Arithmetic& arithmetic) {
  const auto [begin, end] = head.range(row);
  std::vector<double> biases(end - begin);
  head.bias(row, begin, biases);
  DotErrors dots(head, row, arithmetic);
  RowLogits found{.query_errors = dots.query_errors(),
                  .extent = end - begin,
                  .scales_weights = head.scales_weights,
                  .top = head.sink(row)};
  if (head.rows_alike == 0) found.keys.reserve(end - begin + 1);
  if (head.sink(row) > -kInfinity) found.keys.push_back({-1, head.sink(row)});

  Matrix run_keys(kRun, head.head_dim);
  KeyRange run{begin, begin};  // visible keys, which are read together
  for (int64_t j = begin; j < end; ++j) {
    if (biases[j - begin] == -kInfinity) continue;
    if (j >= run.end) {
      run = {j, j + 1};
      while (run.end < std::min(end, j + kRun) && biases[run.end - begin] > -kInfinity) ++run.end;
      head.keys(run, run_keys.data());
    }
    Logit logit = dots.of(j, {run_keys.row(j - run.begin).data(), head.head_dim});
    if (head.softcap > 0) apply_softcap(logit, head.softcap, arithmetic.tanh_error);
    const double magnitude = std::abs(logit.x) + (head.is_plain() ? 0 : head.bias_magnitude(row, j));
    logit.x += biases[j - begin];
    logit.arithmetic += kScalarSteps * std::max(0.0, magnitude - std::abs(logit.x));
    // Code that keeps its logits in 16 bits, and so declares both of these, also rounds their sum with the
    // bias.
    if (head.has_bias && biases[j - begin] != 0 && arithmetic.kv.rounds())
      logit.arithmetic += arithmetic.query.relative * (std::abs(logit.x) + logit.delta());
    if (head.interleaves_passes) logit.pass = head.pass_of(j);
    if (head.has_codes) logit.value_unit = head.value_unit(j);
    found.top = std::max(found.top, logit.x);
    found.keys.push_back(logit);
  }

  const auto merges = static_cast<double>(arithmetic.merges + arithmetic.pass_merges);
  const auto scalar_error = [&](double x) {
    return (kScalarSteps + (merges - 1) * kMergeSteps) * (std::abs(x) + std::abs(found.top)) +
           merges * arithmetic.exp_error;
  };
  for (Logit& logit : found.keys) logit.arithmetic += scalar_error(logit.x);
  found.run_error = scalar_error(found.top);
  if (head.has_bias) drop_weightless(found, biases, begin);
  if (head.interleaves_passes) std::ranges::stable_sort(found.keys, {}, &Logit::pass);
  return found;
}

}  // namespace attncheck::reference
