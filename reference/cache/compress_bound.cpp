#include "reference/cache/compress_bound.h"

#include "reference/cache/compress_steps.h"
#include "reference/indexer/hadamard.h"

namespace attncheck::reference {
namespace {

using Eigen::ArrayXd;
using Eigen::ArrayXXd;

constexpr double kRescaleError = 0x1p-19;   // of an fp32 exponential that rescales a running sum
constexpr double kScoreError = 8 * kEps;    // a score and the maximum, in their difference and in log2(e)
constexpr double kLargestExponent = 80;     // from there on, the spread of x is the smaller bound
constexpr double kProductError = 8 * kEps;  // a few fp32 products, or one with an approximate reciprocal

// The error of numbers that are rounded when they are already off by `error`.
ArrayXd after_rounding(const ArrayXd& exact, const ArrayXd& error, const Rounding& rounding) {
  return error + (exact.abs() + error).unaryExpr([&](double size) { return rounding.at(size); });
}

ArrayXd pooling_error(const PooledTokens& tokens, const ArrayXd& y, const CompressArithmetic& a) {
  const auto n = static_cast<double>(tokens.x.cols());
  const ArrayXd top = tokens.scores.rowwise().maxCoeff();
  const ArrayXXd exponent = tokens.scores.colwise() - top;
  const ArrayXXd slack = kScoreError * (tokens.scores.abs().colwise() + top.abs()) +
                         (-std::log1p(-std::min(a.exp_error, 0.5)) + n * kRescaleError);
  const ArrayXXd high = (exponent + slack).min(kLargestExponent).exp();
  const ArrayXd least_sum = (exponent - slack).exp().rowwise().sum().max(kTiniest);

  // Wrong weights still give an average, so they move y only by the distances of the tokens from it.
  const ArrayXXd distance = (tokens.x.colwise() - y).abs();
  const ArrayXd moved = ((high - exponent.exp()) * distance).rowwise().sum() / least_sum;
  const ArrayXd mass = (high * tokens.x.abs()).rowwise().sum() / least_sum;
  const double relative =
      kAddition * (3 * n + kExtraAdditions) + a.weights.relative * (3 + 4 * a.weights.relative);
  const double least = std::max(kTiniest, a.weights.absolute);
  return moved.min(distance.rowwise().maxCoeff()) + relative * mass.min(tokens.x.abs().rowwise().maxCoeff()) +
         least * (tokens.x.abs().rowwise().sum() + n * (y.abs() + 1));
}

ArrayXd norm_error(const CompressKvArgs& args, const ArrayXd& y, const ArrayXd& error, const Rounding& step) {
  const auto d = static_cast<double>(y.size());
  const auto factor_of = [&](const ArrayXd& sizes, double underflow) {
    return 1 / std::sqrt(std::max(sizes.square().mean() + underflow, 0.0) + args.eps);
  };
  // The root halves the error of the sum. The additions that are left over cover an approximate root.
  const double in_fp32 = kAddition * (d / 2 + kExtraAdditions);
  const ArrayXd largest = y.abs() + error;
  const double exact = factor_of(y, 0);
  const double high = factor_of((y.abs() - error).max(0), -2 * kTiniest) * (1 + in_fp32);
  const double low = largest.square().sum() > FLT_MAX ? 0 : factor_of(largest, 0) * (1 - in_fp32);
  const ArrayXd scaled = error * high + y.abs() * std::max(high - exact, exact - low);

  ArrayXd weight(y.size());
  args.norm_weight->read_row(args.norm_weight->data, weight.data());
  const ArrayXd weighted = after_rounding(y * exact, scaled, step) * weight.abs();
  return weighted + kProductError * ((y * exact * weight).abs() + weighted) + kTiniest * (high + 1);
}

// Of the last r numbers. Each of the two products, and its cosine or sine, may be rounded.
ArrayXd rotation_error(const EntryRotation& by, const ArrayXd& y, const ArrayXd& error,
                       const Rounding& step) {
  const auto of_product = [&](const ArrayXd& number, const ArrayXd& off, const ArrayXd& factor) {
    const ArrayXd factor_off = after_rounding(factor, ArrayXd::Zero(factor.size()), step);
    const ArrayXd product_off = off * factor.abs() + (number.abs() + off) * factor_off;
    return after_rounding(number * factor, product_off + kAddition * (number * factor).abs(), step);
  };
  const int64_t r = by.own.size();
  return of_product(y.tail(r), error.tail(r), by.own) +
         of_product(by.partners(y), by.partners(error), by.other);
}

// The errors that the transform adds to those that it is given.
ArrayXd transform_error(const EntrySteps& y, const ArrayXd& error, const Rounding& step) {
  const int64_t d = error.size();
  const double root = std::sqrt(static_cast<double>(d));
  const double in_fp32 = hadamard_error(d) * (y.rotated.abs() + error).sum() / root + root * kTiniest;
  // The sums may be rounded before their factor, and again after it.
  const double twice = step.relative * (2 + step.relative);
  return in_fp32 + twice * (y.result.abs() + error.sum() / root + in_fp32) + 2 * step.absolute;
}

}  // namespace

BoundedEntry bounded_entry(const CompressKvArgs& stored, const CompressKvArgs::Token& closing,
                           const CompressArithmetic& arithmetic) {
  const Rounding& step = arithmetic.step;
  const PooledTokens tokens(stored, closing);
  const EntrySteps y(stored, closing, tokens);
  ArrayXd unrounded =
      pooling_error(tokens, y.pooled, arithmetic);  // the error before the latest step's rounding
  if (stored.norm_weight)
    unrounded = norm_error(stored, y.pooled, after_rounding(y.pooled, unrounded, step), step);
  if (const int64_t r = stored.rope_dim(); r > 0) {
    unrounded.tail(r) = rotation_error(EntryRotation(stored, closing), y.normed,
                                       after_rounding(y.normed, unrounded, step), step);
  }
  ArrayXd error = after_rounding(y.rotated, unrounded, step);
  double radius = error.matrix().norm();
  if (stored.hadamard) {  // an output may gather all the errors of the row, but their Euclidean norm stays
    const ArrayXd own = transform_error(y, error, step);
    error = own + error.sum() / std::sqrt(static_cast<double>(error.size()));
    radius += own.matrix().norm();
  } else {
    error = after_rounding(y.rotated, unrounded, arithmetic.last);
  }
  return {{y.result.begin(), y.result.end()}, {error.begin(), error.end()}, radius};
}

}  // namespace attncheck::reference
