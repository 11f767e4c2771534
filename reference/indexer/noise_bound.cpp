#include "reference/indexer/noise_bound.h"

namespace attncheck::reference {
namespace {

constexpr double kLeastSize = 0x1p-30;  // no divisor is smaller, so that absolute errors stay in range
constexpr float kUnderflow = 0x1p-55F;  // covers the root of a sum of squares that underflow
constexpr double kOwnError = 0x1p-10;   // covers the roundings of the bound's own fp32 sums

}  // namespace

using Eigen::ArrayXd;
using Eigen::ArrayXf;
using Eigen::MatrixXf;

NoiseBound::NoiseBound(const Matrix& q, const Eigen::VectorXd& weights, const Arithmetic& arithmetic,
                       const QueryError& error, int64_t token, int64_t logits)
    : noise_(*error.noise),
      scoring_(q.rows(), weights, arithmetic, &error, token),
      // Each logit and each dot product has two tails, and the projection takes half of the false alarms.
      deviations_(std::sqrt(2 * std::log(4 * static_cast<double>(logits * (q.cols() + 1)) / kFalseAlarms))),
      of_result_((1 + scoring_.of_result) * (1 + arithmetic.partials.relative) - 1) {
  const Matrix most = q.cwiseAbs() + heads_of(error.q, token);
  const ArrayXd norm = most.colwise().norm();
  const ArrayXd size = norm.max(kLeastSize);
  inverse_size_ = size.inverse();
  unit_ = std::max(((weights.cwiseAbs() + scoring_.of_product).array() * size).maxCoeff(), kTiniest);
  weights_ = (weights.array() * size / unit_).cast<float>();
  weight_error_ = (scoring_.of_product.array() * size / unit_).cast<float>();

  // The terms' magnitudes add up to at most the product of the norms, and a key's norm exceeds its numbers.
  // A narrow accumulator's error is large enough to be worth the sum itself.
  const bool narrow = arithmetic.narrow_step > 0;
  if (narrow) {
    const ArrayXd factor = (1 + of_result_) * scoring_.of_terms * inverse_size_;
    term_errors_ = (factor.matrix().asDiagonal() * most.transpose()).cast<float>();
  }
  const double flushed = arithmetic.flush_below * std::sqrt(static_cast<double>(q.rows()));
  const ArrayXd per_norm = vector_of(noise_.bias, token).array() + (narrow ? 0 : scoring_.of_terms) * norm +
                           scoring_.of_aligned * scoring_.least_normal + flushed;
  const ArrayXd fixed = scoring_.of_aligned * arithmetic.least_normal * norm.max(scoring_.least_normal) +
                        flushed * norm + arithmetic.partials.absolute;
  error_per_norm_ = ((1 + of_result_) * per_norm / size).cast<float>();
  fixed_error_ = ((1 + of_result_) * fixed / size).cast<float>();

  variance_ = (inverse_size_.square().matrix().asDiagonal() * heads_of(noise_.variance, token).transpose())
                  .cast<float>();
  turned_ = pairs_of((inverse_size_.matrix().asDiagonal() * q.transpose()).cast<float>());
  const Eigen::VectorXf turn = vector_of(noise_.turn, token).cast<float>();
  turned_.first *= turn.asDiagonal();
  turned_.second *= turn.asDiagonal();
  turn_sizes_ = turned_.sizes();
}

// The transform is its own inverse, and keeps dot products.
NoiseBound::Pairs NoiseBound::pairs_of(MatrixXf rows) const {
  const int64_t pairs = noise_.rope.dim / 2;
  const int64_t d = rows.cols();
  if (noise_.hadamard && pairs > 0) {
    for (int64_t half = 1; half < d; half *= 2) {
      for (int64_t first = 0; first < d; first += 2 * half) {
        ArrayXf::MapType low(rows.col(first).data(), half * rows.rows());
        ArrayXf::MapType high(rows.col(first + half).data(), half * rows.rows());
        low += high;
        high = low - 2 * high;
      }
    }
    rows.leftCols(2 * pairs) /= std::sqrt(static_cast<float>(d));
  }
  if (!noise_.rope.interleaved) return {rows.leftCols(pairs), rows.middleCols(pairs, pairs)};
  return {rows(Eigen::all, Eigen::seqN(0, pairs, 2)), rows(Eigen::all, Eigen::seqN(1, pairs, 2))};
}

ArrayXd NoiseBound::operator()(const KeyBlock& keys, const Matrix& dots) const {
  const int64_t count = dots.rows();
  const int64_t heads = dots.cols();
  ArrayXd size(count);
  MatrixXf k(keys.k.cols(), count);
  for (int64_t j = 0; j < count; ++j) {
    size[j] = std::max(keys.k.row(j).norm(), kLeastSize);
    k.col(j) = (keys.k.row(j) * (1 / size[j])).cast<float>();
  }
  const MatrixXf variances = variance_ * k.cwiseAbs2();  // [H,keys], as are `turns`, `terms` and `open`
  const MatrixXf pair_sizes = pairs_of(k.transpose()).sizes();
  const MatrixXf turns = turn_sizes_ * pair_sizes.transpose();
  const MatrixXf terms = term_errors_.size() > 0 ? MatrixXf(term_errors_ * k.cwiseAbs()) : MatrixXf();

  MatrixXf open(heads, count);  // the weight of a head whose ReLU lets the exact product through
  ArrayXd sum(count);
  ArrayXf x(heads), deviation(heads), reach(heads), other(heads), bends(heads), highest(heads);
  const auto step = [](const auto& value) { return (value * 0x1p120F).max(0.0F).min(1.0F); };  // value > 0
  for (int64_t j = 0; j < count; ++j) {
    const auto variance = variances.col(j).array();
    const auto turn = turns.col(j).array();
    x = (dots.row(j).transpose().array() * inverse_size_ * (1 / size[j])).cast<float>();
    open.col(j) = weights_ * step(x);
    deviation = (variance + kUnderflow * kUnderflow).sqrt();
    reach = turn + deviations_ * deviation;
    bends = step(reach - x.abs());  // the errors may carry the product across 0
    const float spread = (weights_.square() * variance * (2 * bends).max(step(x))).sum();
    other = error_per_norm_ + fixed_error_ * static_cast<float>(1 / size[j]) + of_result_ * (x.abs() + reach);
    if (terms.size() > 0) other += terms.col(j).array();
    highest = (x + reach + other).max(0.0F);
    // At a bend, noise without a mean raises the ReLU's mean, and a turn does not act as it does on a line.
    const auto raised = bends * variance / (4 * (x.abs() - turn).max(deviation / 2));
    const auto worst = raised + (turn - x.abs()).max(0.0F) + other.min(highest);
    sum[j] = deviations_ * (std::sqrt(spread) + kUnderflow) +
             (weights_.abs() * worst + weight_error_ * highest).sum();
  }
  // All heads turn alike, so their pairs are added with their signs first.
  const Pairs together{open.transpose() * turned_.first, open.transpose() * turned_.second};
  sum += (together.sizes() * pair_sizes.array()).rowwise().sum().cast<double>();
  return scoring_.scaled(keys, (1 + kOwnError) * unit_ * size * sum);
}

}  // namespace attncheck::reference
