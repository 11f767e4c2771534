#include "reference/indexer/index_logits.h"

#include <Eigen/Core>

#include "reference/parallel.h"

namespace attncheck::reference {
namespace {

using Eigen::ArrayXd;
using Eigen::ArrayXXd;
using Eigen::MatrixXd;
using Eigen::VectorXd;

constexpr int64_t kBlock = 256;  // keys at a time

// One column for each head.
MatrixXd heads_of(const Tensor& q, int64_t token) {
  MatrixXd heads(q.shape[2], q.shape[1]);
  for (int64_t h = 0; h < heads.cols(); ++h) q.read_row(q.at(token, h), heads.col(h).data());
  return heads;
}

VectorXd vector_of(const Tensor& tensor, int64_t token) {
  VectorXd values(tensor.shape[1]);
  tensor.read_row(tensor.at(token), values.data());
  return values;
}

// Some keys of one row.
struct Block {
  MatrixXd k;  // one column for each key
  ArrayXd scales;

  Block(const IndexLogitsArgs& a, int64_t request, int64_t first, int64_t count)
      : k(a.head_dim(), count), scales(count) {
    for (int64_t j = 0; j < count; ++j) {
      const Slot slot = a.locate(request, first + j);
      a.keys.codes.read_row(a.keys.codes.at(slot.page, slot.offset), k.col(j).data());
      scales[j] = a.keys.scale(slot);
    }
  }
};

// docs/operations/indexer.md derives it.
class RowBound {
 public:
  RowBound(const MatrixXd& q, const VectorXd& weights, const Arithmetic& arithmetic, const QueryError* error,
           int64_t token)
      : arithmetic_(arithmetic),
        q_size_(q.cwiseAbs()),
        weight_error_(error != nullptr ? vector_of(error->weights, token) : VectorXd::Zero(q.cols())),
        weight_size_(weights.cwiseAbs() + weight_error_) {
    const auto d = static_cast<double>(q.rows());
    const auto span = static_cast<double>(arithmetic.narrow_span);
    // d additions that may truncate, and one rounding each of a key times its scale and of a product.
    const double dot_error = 2 * kEps * (d + 1) + arithmetic.narrow_step * (span > 0 ? std::min(d, span) : d);
    const MatrixXd given = error != nullptr ? heads_of(error->q, token) : MatrixXd::Zero(q.rows(), q.cols());
    const MatrixXd flushed = (q_size_.array() < arithmetic.flush_below).select(q_size_, 0.0);
    q_size_ += given;
    q_error_ = given + dot_error * q_size_ + flushed;
    // H additions that may truncate, and the products with the weight and the scale.
    sum_error_ = 2 * kEps * static_cast<double>(q.cols() + 2);
    underflow_ = kTiniest * (d * weight_size_.sum() + static_cast<double>(q.cols() + 1));
  }

  ArrayXd operator()(const Block& keys, const ArrayXXd& dots) const {
    const MatrixXd k_size = keys.k.cwiseAbs();
    MatrixXd spread = k_size.transpose() * q_error_;
    if (arithmetic_.flush_below > 0) {
      const MatrixXd flushed = (k_size.array() < arithmetic_.flush_below).select(k_size, 0.0);
      spread += flushed.transpose() * q_size_;
    }
    const Rounding& stored = arithmetic_.partials;
    const ArrayXXd delta = spread.array() + stored.relative * (dots.abs() + spread.array()) + stored.absolute;
    const MatrixXd highest = (dots + delta).max(0.0);
    const MatrixXd moved = highest.array().min(delta);  // the ReLU hides the error of a negative product
    const ArrayXd sum = moved * weight_size_ + highest * (weight_error_ + sum_error_ * weight_size_);
    return keys.scales.abs() * sum + keys.scales.abs().max(1.0) * underflow_;
  }

 private:
  const Arithmetic& arithmetic_;
  MatrixXd q_size_;
  MatrixXd q_error_;
  VectorXd weight_error_;
  VectorXd weight_size_;
  double sum_error_ = 0;
  double underflow_ = 0;
};

void store(const Tensor& target, int64_t token, int64_t first, const ArrayXd& values) {
  const Tensor columns = target.select(0, token).slice(0, first, first + values.size());
  columns.write_row(columns.data, values.data());
}

Bounded score(const IndexLogitsArgs& a, const Arithmetic* arithmetic, const QueryError* error) {
  const Shape shape{a.tokens(), a.columns()};
  Bounded logits{Tensor::full(DType::f64, shape, -kInfinity),
                 arithmetic != nullptr ? Tensor::full(DType::f64, shape, kNaN) : Tensor{}};
  const std::vector<KeyWindow> windows = a.windows();
  parallel_for(a.tokens(), [&](int64_t token) {
    const auto [request, begin, end] = windows[token];
    if (begin == end) return;
    const MatrixXd q = heads_of(a.q, token);
    const VectorXd weights = vector_of(a.weights, token);
    std::optional<RowBound> bound;
    if (arithmetic != nullptr) bound.emplace(q, weights, *arithmetic, error, token);
    for (int64_t first = begin; first < end; first += kBlock) {
      const Block keys(a, request, first, std::min(kBlock, end - first));
      const MatrixXd dots = keys.k.transpose() * q;
      const MatrixXd relu = dots.cwiseMax(0.0);
      store(logits.value, token, first, keys.scales * (relu * weights).array());
      if (bound) store(logits.bound, token, first, (*bound)(keys, dots));
    }
  });
  return logits;
}

}  // namespace

Tensor index_logits(const IndexLogitsArgs& args) { return score(args, nullptr, nullptr).value; }

Bounded index_logits(const IndexLogitsArgs& args, const Arithmetic& arithmetic, const QueryError* error) {
  return score(args, &arithmetic, error);
}

}  // namespace attncheck::reference
