// docs/internals/bounds/indexer.md derives the bounds.
#include "reference/indexer/index_project.h"

#include <Eigen/Core>
#include <numbers>
#include <numeric>

#include "core/parallel.h"
#include "reference/indexer/row_errors.h"
#include "reference/product.h"

namespace attncheck::reference {
namespace {

using Eigen::ArrayXd;

constexpr double kFastSine = 0x1p-20;  // the absolute error of one
constexpr int64_t kTokensAtOnce = 256;

double least_normal_of(DType dtype) { return std::ldexp(1.0, 1 - format_of(dtype).bias); }

void transform(ArrayXd& x) { hadamard_row({x.data(), static_cast<size_t>(x.size())}); }

Matrix matrix_of(const Tensor& rows) {
  Matrix matrix(rows.shape[0], rows.shape[1]);
  for (int64_t i = 0; i < matrix.rows(); ++i) rows.read_row(rows.at(i), matrix.row(i).data());
  return matrix;
}

ArrayXd array_of(const Tensor& vector) { return matrix_of(vector.unsqueezed(0)).row(0); }

// Writes a row, or widens its bound to cover another result that is as right.
void store(const Bounded& out, int64_t offset, const ArrayXd& value, const ArrayXd& bound, bool alternative) {
  Eigen::Map<ArrayXd> values(reinterpret_cast<double*>(out.value.data) + offset, value.size());
  Eigen::Map<ArrayXd> bounds(reinterpret_cast<double*>(out.bound.data) + offset, value.size());
  if (!alternative) values = value;
  bounds = bounds.max(bound + (value - values).abs());
}

// f_i, and how far fp32 may move the angle, per unit of position.
struct Frequencies {
  ArrayXd value;
  ArrayXd error;
};

Frequencies frequencies_of(const Rope& rope) {
  const auto r = static_cast<double>(rope.dim);
  const auto pair_with_turns = [&](double turns) {
    return r * std::log(static_cast<double>(rope.yarn_original_len) / (2 * std::numbers::pi * turns)) /
           (2 * std::log(rope.theta));
  };
  const bool yarn = rope.yarn_factor > 1;
  const double lo = yarn ? std::max(std::floor(pair_with_turns(32)), 0.0) : 0;
  const double hi = yarn ? std::min(std::ceil(pair_with_turns(1)), r - 1) : 0;
  Frequencies f{ArrayXd(rope.dim / 2), ArrayXd(rope.dim / 2)};
  for (int64_t i = 0; i < rope.dim / 2; ++i) {
    const auto pair = static_cast<double>(i);
    const double plain = std::pow(rope.theta, -2 * pair / r);
    const double ramp = yarn ? std::clamp((pair - lo) / std::max(hi - lo, 0.001), 0.0, 1.0) : 0;
    f.value[i] = plain * (1 - ramp + ramp / rope.yarn_factor);
    // The position, the product and a reduction by 2 pi: 4 eps. But for f_0 = 1, a power that is good to four
    // units in the last place and its reciprocal: 9 eps; and four roundings in its exponent, ln f.
    const double relative = 4 + (i == 0 ? 0 : 9 - 4 * std::log(plain));
    // YaRN's factor is a difference of numbers near 1, so its four roundings do not shrink with it.
    f.error[i] = kEps * (relative * f.value[i] + (ramp > 0 ? 4 * plain : 0));
  }
  return f;
}

// One token's RoPE. Number j becomes x_j * cos_j + x_partner(j) * sin_j; outside the first r, cos is 1 and
// sin 0.
struct Rotation {
  std::vector<int64_t> partner;
  ArrayXd cos, sin;
  ArrayXd rotated;      // 1 or 0
  ArrayXd angle_error;  // in radians

  Rotation(const Rope& rope, const Frequencies& f, int64_t position, int64_t head_dim)
      : partner(head_dim),
        cos(ArrayXd::Ones(head_dim)),
        sin(ArrayXd::Zero(head_dim)),
        rotated(sin),
        angle_error(sin) {
    std::iota(partner.begin(), partner.end(), 0);
    const auto p = static_cast<double>(position);
    for (int64_t i = 0; i < rope.dim / 2; ++i) {
      const int64_t a = rope.interleaved ? 2 * i : i;
      const int64_t b = rope.interleaved ? 2 * i + 1 : i + rope.dim / 2;
      std::swap(partner[a], partner[b]);
      cos[a] = cos[b] = std::cos(p * f.value[i]);
      sin[b] = std::sin(p * f.value[i]);
      sin[a] = -sin[b];
      rotated[a] = rotated[b] = 1;
      angle_error[a] = angle_error[b] = p * f.error[i];
    }
  }

  // The most that a kernel's cosines or sines may be.
  ArrayXd most(const ArrayXd& exact) const {
    return (exact.abs() + angle_error).min(1) + kFastSine * rotated;
  }

  ArrayXd swapped(const ArrayXd& x) const { return x(partner); }
  ArrayXd operator()(const ArrayXd& x) const { return x * cos + swapped(x) * sin; }
};

// A head on its way through the steps, with the errors that it may have gathered.
struct Row {
  ArrayXd value;
  std::vector<RowErrors::Step> steps;  // each number has its own error
  std::vector<ArrayXd> drifts;         // one unknown factor in [-1, 1] times a whole vector
  ArrayXd bias;                        // of a product: the most that the mean of its error can be
};

class Projector {
 public:
  Projector(const IndexProjectArgs& args, const ProjectionArithmetic& arithmetic, const QueryNoise* noise)
      : args_(args),
        arithmetic_(arithmetic),
        noise_(noise),
        step_(arithmetic.step.relative),
        frequencies_(frequencies_of(args.rope)),
        // Each output, and each of the sums behind it, has two tails. The logits take half the false alarms.
        log_odds_(
            std::log(8 * static_cast<double>((args.tokens() + 1) * (args.heads() + 2) * args.head_dim()) /
                     kFalseAlarms)) {}

  void queries(const Bounded& q, int64_t first, int64_t last, int64_t head) const {
    const int64_t d = args_.head_dim();
    const Product product =
        multiply(matrix_of(args_.q_latent.slice(0, first, last)), ArrayXd::Zero(last - first),
                 args_.wq.slice(0, head * d, (head + 1) * d));
    for (int64_t t = first; t < last; ++t) {
      const Rotation turn = rotation_of(t);
      const Row row = row_of(product, t - first);
      finish(row, turn, q, (t * args_.heads() + head) * d, false);
      if (noise_ != nullptr) record_noise(row, turn, t, head);
    }
  }

  // A kernel may round the dequantized `hidden` to the type `rounded` first. That result is as right.
  void keys_and_gates(const Projections& out, int64_t first, int64_t last,
                      std::optional<DType> rounded) const {
    const Matrix hidden = hidden_rows(first, last, rounded);
    ArrayXd least_normal = ArrayXd::Constant(last - first, least_normal_of(args_.hidden.dtype));
    if (args_.hidden_scale)
      least_normal *= matrix_of(args_.hidden_scale->slice(0, first, last)).array().abs().rowwise().maxCoeff();
    const Product keys = multiply(hidden, least_normal, args_.wk);
    const Product gates = multiply(hidden, least_normal, args_.w_gate);
    const double factor = 1 / std::sqrt(static_cast<double>(args_.heads() * args_.head_dim()));
    for (int64_t t = first; t < last; ++t) {
      finish(normalized(row_of(keys, t - first)), rotation_of(t), out.k, t * args_.head_dim(),
             rounded.has_value());
      // The product is one step, and H^-1/2 and d^-1/2 may be one each.
      const Row gate = row_of(gates, t - first);
      const ArrayXd radius = gate.steps[0].radius;
      store(out.gate, t * args_.heads(), factor * gate.value,
            factor * radius + 2 * step_rounding((1 + step_) * factor * (gate.value.abs() + radius)),
            rounded.has_value());
    }
  }

 private:
  struct Product {
    Matrix value;
    Matrix error;
    Matrix bias;  // the most that the error's mean can be
  };

  ArrayXd step_rounding(const ArrayXd& x) const { return (step_ * x.abs()).max(arithmetic_.step.absolute); }

  Row row_of(const Product& product, int64_t i) const {
    const ArrayXd x = product.value.row(i);
    const ArrayXd sum_error = product.error.row(i);
    return {x, {{x, sum_error + step_rounding(x.abs() + sum_error)}}, {}, product.bias.row(i)};
  }

  Rotation rotation_of(int64_t token) const {
    return {args_.rope, frequencies_, args_.positions.integer(token), args_.head_dim()};
  }

  Matrix hidden_rows(int64_t first, int64_t last, std::optional<DType> rounded) const {
    Matrix hidden = matrix_of(args_.hidden.slice(0, first, last));
    if (!args_.hidden_scale) return hidden;
    const Matrix scales = matrix_of(args_.hidden_scale->slice(0, first, last));
    const int64_t run = hidden.cols() / scales.cols();
    for (int64_t g = 0; g < scales.cols(); ++g)
      hidden.middleCols(g * run, run).array().colwise() *= scales.col(g).array();
    if (!rounded) return hidden;
    const Format format = format_of(*rounded);
    return hidden.unaryExpr([&](double x) { return decode(format, encode(format, static_cast<float>(x))); });
  }

  // What x * weights^T loses with factors that are flushed, or that underflow when they are rounded.
  Matrix underflow_of(const Matrix& x, const Matrix& weights) const {
    const Rounding& factors = arithmetic_.factors;
    Matrix lost = Matrix::Zero(x.rows(), weights.rows());
    if (arithmetic_.flush_below == 0 && factors.absolute == 0) return lost;
    const auto loss = [&](double factor) {
      const double size = std::abs(factor);
      if (size < arithmetic_.flush_below) return size;
      return size * factors.relative < factors.absolute ? std::min(size, factors.absolute) : 0;
    };
    const Matrix x_loss = x.unaryExpr(loss);
    const Matrix weight_loss = weights.unaryExpr(loss);
    const Matrix x_size = x.cwiseAbs() + x_loss;
    const Matrix weight_size = weights.cwiseAbs();
    if (!x_loss.isZero(0)) add_product(lost, x_loss, weight_size.transpose());
    if (!weight_loss.isZero(0)) add_product(lost, x_size, weight_loss.transpose());
    return (1 + factors.relative) * lost;
  }

  // x * weights^T. Each addition may truncate, and so errs by 2 eps of a partial sum; adding a zero is exact.
  // `own_least_normal` is that of each row of x, if the kernel may multiply it in a type of its own.
  Product multiply(const Matrix& x, const ArrayXd& own_least_normal, const Tensor& weight_rows) const {
    const Rounding& factors = arithmetic_.factors;
    const Matrix weights = matrix_of(weight_rows);
    const Matrix squares = x.array().square();
    const Matrix weight_squares = weights.array().square();
    Product product{reference::product(x, weights.transpose()),
                    reference::product(squares, weight_squares.transpose()), underflow_of(x, weights)};
    const double least_normal = std::max(least_normal_of(args_.wq.dtype),
                                         factors.relative > 0 ? factors.absolute / factors.relative : 0);
    const ArrayXd largest_weight = weight_squares.rowwise().maxCoeff().array().sqrt().max(least_normal);
    for (int64_t i = 0; i < x.rows(); ++i) {
      const auto n = static_cast<double>((x.row(i).array() != 0).count());
      const ArrayXd sum = product.value.row(i).array().abs();
      const ArrayXd norm = product.error.row(i).array().sqrt();
      // The magnitudes of the terms add up to at most sqrt(n) * norm. A kernel's order does not depend on
      // their signs, so Hoeffding's bound for a sample without replacement also holds for a partial sum.
      const ArrayXd spread = sum + std::sqrt(2 * log_odds_) * norm;
      const ArrayXd partial = spread.min((std::sqrt(n) * norm + sum) / 2);
      // A matrix unit aligns a subnormal factor as if it were the least normal number.
      const ArrayXd aligned = (std::max(least_normal, own_least_normal[i]) * largest_weight)
                                  .max(least_normal * x.row(i).cwiseAbs().maxCoeff());
      const double additions = n > 0 ? 2 * kEps * (n + 4) : 0;  // the 4: products in fp32, and hidden_scale
      const double rounding = factors.relative * (2 + factors.relative);
      const ArrayXd lost = product.bias.row(i).array() + n * kTiniest;
      const ArrayXd error =
          additions * partial.max(aligned) + rounding * spread.min(std::sqrt(n) * norm) + lost;
      product.error.row(i) = error;
      // Averaged over the additions and their orders, a partial sum is at most (sum + norm) / 2.
      product.bias.row(i) =
          error.min(additions * ((sum + norm) / 2).max(aligned) + lost +
                    (factors.biased ? rounding * (sum + norm) : ArrayXd::Zero(sum.size()).eval()));
    }
    return product;
  }

  // With errors e, a kernel gets z' = (z + (e - mean e) / sigma) * sigma / sigma'.
  Row normalized(const Row& in) const {
    const ArrayXd& x = in.value;
    const ArrayXd& radius = in.steps[0].radius;
    const auto d = static_cast<double>(x.size());
    const double sigma = std::sqrt((x - x.mean()).square().mean() + IndexProjectArgs::kNormEpsilon);
    const ArrayXd weight = array_of(args_.k_norm_weight);
    const ArrayXd scaled = (x - x.mean()) / sigma * weight;
    const ArrayXd y = scaled + array_of(args_.k_norm_bias);

    // sigma is a norm, so errors move it by at most theirs. The variance may be mean(x^2) - mean(x)^2 in
    // fp32.
    const double sums = 2 * kEps * (d + 4);
    const double moved =
        std::sqrt(radius.square().mean()) + 3 * sums * (x.abs() + radius).square().mean() / sigma;
    const double least = std::max(sigma - moved, std::sqrt(IndexProjectArgs::kNormEpsilon));
    const double stretch =
        std::max(sigma / least - 1, moved / sigma) + 8 * kEps;  // the root, and two products
    const double gain = (1 + stretch) / sigma;
    const double mean_error =
        RowErrors::sum_of(in.steps[0], log_odds_) / d + sums * (x.abs() + radius).mean();

    const ArrayXd passed = gain * radius * weight.abs();
    const ArrayXd reach = y.abs() + passed + stretch * scaled.abs() + gain * mean_error * weight.abs();
    const ArrayXd rounded = step_rounding(reach) + 8 * kEps * scaled.abs();  // the products, before the bias
    return {y, {{x, passed}, {y, rounded}}, {stretch * scaled, gain * mean_error * weight}, {}};
  }

  // RoPE and the Hadamard transform.
  void finish(Row row, const Rotation& turn, const Bounded& out, int64_t offset, bool alternative) const {
    const ArrayXd& x = row.value;
    ArrayXd y = turn(x);
    const ArrayXd cos = turn.most(turn.cos);
    const ArrayXd sin = turn.most(turn.sin);

    // An error in x_j reaches y_j and y_partner(j).
    RowErrors errors(turn.partner);
    ArrayXd before = ArrayXd::Zero(x.size());
    for (const RowErrors::Step& step : row.steps) {
      errors.add(step.value, step.radius * cos, step.radius * sin);
      before += step.radius;
    }
    for (const ArrayXd& drift : row.drifts) before += drift.abs();

    // The cosine and the sine, each product and the sum may all be rounded.
    const ArrayXd reach = (1 + 2 * step_) * (x.abs() + before) * turn.rotated;
    const ArrayXd none = ArrayXd::Zero(x.size());
    errors.add(turn.cos, (step_ * cos + kFastSine) * reach, none);
    errors.add(turn.sin, none, (step_ * sin + kFastSine) * reach);
    errors.add(x * turn.cos, step_rounding(reach * cos) * turn.rotated, none);
    errors.add(x * turn.sin, none, step_rounding(reach * sin) * turn.rotated);

    // A wrong angle turns the pair, and with it whatever has drifted.
    const auto turned = [&](const ArrayXd& v) -> ArrayXd {
      return turn.swapped(v).abs() * turn.angle_error.min(1) +
             v.abs() * (turn.angle_error.square() / 2).min(2);
    };
    ArrayXd worst = turned(y);
    for (ArrayXd& drift : row.drifts) {
      drift = turn(drift);
      worst += turned(drift);
    }

    ArrayXd bound = errors.each() + worst;
    if (args_.hadamard) {
      for (const ArrayXd& drift : row.drifts) bound += drift.abs();
      const ArrayXd magnitude = y.abs() + bound;
      errors.add(y, step_rounding(magnitude) * turn.rotated, none);
      const double sum =
          errors.signed_sum(log_odds_) + worst.sum() + hadamard_error(x.size()) * magnitude.sum();
      bound.setConstant(sum / std::sqrt(static_cast<double>(x.size())));
      transform(y);
      for (ArrayXd& drift : row.drifts) transform(drift);
    }
    for (const ArrayXd& drift : row.drifts) bound += drift.abs();
    if (args_.hadamard) bound += step_rounding(y.abs() + bound);  // the sum, before its factor
    store(out, offset, y, bound, alternative);
  }

  // The errors of `finish`, for a head of q.
  void record_noise(const Row& row, const Rotation& turn, int64_t token, int64_t head) const {
    const auto d = static_cast<double>(row.value.size());
    const ArrayXd& radius = row.steps[0].radius;
    const ArrayXd shared = (turn.angle_error.min(2) + step_ + 2 * kFastSine) * turn.rotated;
    const ArrayXd reach = (1 + 2 * step_) * (row.value.abs() + radius);
    const ArrayXd own = reach * turn.most(turn.cos);
    const ArrayXd other = turn.swapped(reach) * turn.most(turn.sin);
    const ArrayXd y = own + other;
    // A rotation keeps the larger variance of a pair. Then the two products and their sum are rounded.
    const ArrayXd rotation =
        step_rounding(own).square() + step_rounding(other).square() + step_rounding(y).square();
    const std::vector<double> counts = copies_of({row.value.data(), static_cast<size_t>(row.value.size())});
    const Eigen::Map<const ArrayXd> copies(counts.data(), row.value.size());
    const double gain = 1 + step_ + 2 * kFastSine;
    ArrayXd variance = copies.max(turn.swapped(copies)) / 3 *
                       ((gain * radius.max(turn.swapped(radius))).square() + rotation * turn.rotated);
    double bias = gain * row.bias.matrix().norm();
    if (args_.hadamard) {
      // No direction has more than the largest variance. The sum is rounded before its factor.
      ArrayXd sums = turn(row.value);
      transform(sums);
      const std::vector<double> alike = copies_of({sums.data(), static_cast<size_t>(sums.size())});
      const double moved = (radius + shared * y + 3 * step_rounding(y)).sum() / std::sqrt(d);
      variance = variance.maxCoeff() + Eigen::Map<const ArrayXd>(alike.data(), sums.size()) / 3 *
                                           step_rounding(sums.abs() + moved).square();
      bias += hadamard_error(row.value.size()) * y.sum();
    }
    // Numbers that underflow all go to 0, and so have a mean.
    noise_->bias.write(noise_->bias.at(token, head), bias + 5 * std::sqrt(d) * arithmetic_.step.absolute);
    noise_->variance.write_row(noise_->variance.at(token, head), variance.data());
    for (int64_t i = 0; head == 0 && i < args_.rope.dim / 2; ++i)
      noise_->turn.write(noise_->turn.at(token, i), shared[args_.rope.interleaved ? 2 * i : i]);
  }

  const IndexProjectArgs& args_;
  ProjectionArithmetic arithmetic_;
  const QueryNoise* noise_;
  double step_;  // the relative error of a step's result
  Frequencies frequencies_;
  double log_odds_;
};

}  // namespace

Projections index_project(const IndexProjectArgs& args, const ProjectionArithmetic& arithmetic,
                          const QueryNoise* noise) {
  const int64_t tokens = args.tokens();
  const int64_t heads = args.heads();
  Projections out{Bounded::zeros({tokens, heads, args.head_dim()}), Bounded::zeros({tokens, args.head_dim()}),
                  Bounded::zeros({tokens, heads})};
  const Projector projector(args, arithmetic, noise);
  parallel_for(ceil_div(tokens, kTokensAtOnce) * (heads + 1), [&](int64_t task) {
    const int64_t first = task / (heads + 1) * kTokensAtOnce;
    const int64_t last = std::min(tokens, first + kTokensAtOnce);
    if (const int64_t head = task % (heads + 1) - 1; head >= 0) {
      projector.queries(out.q, first, last, head);
    } else {
      projector.keys_and_gates(out, first, last, std::nullopt);
      if (!args.hidden_scale) return;
      projector.keys_and_gates(out, first, last, DType::bf16);
      if (args.wk.dtype == DType::f16) projector.keys_and_gates(out, first, last, DType::f16);
    }
  });
  return out;
}

}  // namespace attncheck::reference
