#include "reference/indexer/index_logits.h"

#include "core/parallel.h"
#include "reference/product.h"

namespace attncheck::reference {
namespace {

using Eigen::ArrayXd;
using Eigen::VectorXd;

constexpr int64_t kBlock = 96;  // keys at a time

// One column for each head.
Matrix heads_of(const Tensor& q, int64_t token) {
  Matrix heads(q.shape[1], q.shape[2]);
  for (int64_t h = 0; h < heads.rows(); ++h) q.read_row(q.at(token, h), heads.row(h).data());
  return heads.transpose();
}

VectorXd vector_of(const Tensor& tensor, int64_t token) {
  VectorXd values(tensor.shape[1]);
  tensor.read_row(tensor.at(token), values.data());
  return values;
}

// Some keys of one row.
struct Block {
  Matrix k;  // one row for each key
  ArrayXd scales;

  Block(const IndexLogitsArgs& a, int64_t request, int64_t first, int64_t count)
      : k(count, a.head_dim()), scales(count) {
    for (int64_t j = 0; j < count; ++j) {
      const Slot slot = a.locate(request, first + j);
      a.keys.codes.read_row(a.keys.codes.at(slot.page, slot.offset), k.row(j).data());
      scales[j] = a.keys.scale(slot);
    }
  }
};

// docs/internals/bounds/indexer.md derives it.
class RowBound {
 public:
  RowBound(const Matrix& q, const VectorXd& weights, const Arithmetic& arithmetic, const QueryError* error,
           int64_t token)
      : arithmetic_(arithmetic),
        q_size_(q.cwiseAbs()),
        weight_error_(error != nullptr ? vector_of(error->weights, token) : VectorXd::Zero(q.cols())),
        weight_size_(weights.cwiseAbs() + weight_error_) {
    const auto d = static_cast<double>(q.rows());
    const auto span = static_cast<double>(arithmetic.narrow_span);
    // d additions that may truncate, and one rounding each of a key times its scale and of a product.
    const double dot_error = 2 * kEps * (d + 1) + arithmetic.narrow_step * (span > 0 ? std::min(d, span) : d);
    const Matrix given = error != nullptr ? heads_of(error->q, token) : Matrix::Zero(q.rows(), q.cols());
    const Matrix flushed = (q_size_.array() < arithmetic.flush_below).select(q_size_, 0.0);
    q_size_ += given;
    q_error_ = given + dot_error * q_size_ + flushed;
    // H additions that may truncate, and the products with the weight and the scale.
    sum_error_ = 2 * kEps * static_cast<double>(q.cols() + 2);
    underflow_ = kTiniest * (d * weight_size_.sum() + static_cast<double>(q.cols() + 1));
  }

  ArrayXd operator()(const Block& keys, const Matrix& dots) const {
    const Matrix k_size = keys.k.cwiseAbs();
    Matrix spread = product(k_size, q_error_);
    if (arithmetic_.flush_below > 0) {
      const Matrix flushed = (k_size.array() < arithmetic_.flush_below).select(k_size, 0.0);
      add_product(spread, flushed, q_size_);
    }
    const Rounding& stored = arithmetic_.partials;
    const auto x = dots.array();
    const Matrix delta = spread.array() + stored.relative * (x.abs() + spread.array()) + stored.absolute;
    const Matrix highest = (dots + delta).cwiseMax(0.0);
    const Matrix moved = highest.cwiseMin(delta);  // the ReLU hides the error of a negative product
    const ArrayXd sum = moved * weight_size_ + highest * (weight_error_ + sum_error_ * weight_size_);
    return keys.scales.abs() * sum + keys.scales.abs().max(1.0) * underflow_;
  }

 private:
  const Arithmetic& arithmetic_;
  Matrix q_size_;
  Matrix q_error_;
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
    const Matrix q = heads_of(a.q, token);
    const VectorXd weights = vector_of(a.weights, token);
    std::optional<RowBound> bound;
    if (arithmetic != nullptr) bound.emplace(q, weights, *arithmetic, error, token);
    for (int64_t first = begin; first < end; first += kBlock) {
      const Block keys(a, request, first, std::min(kBlock, end - first));
      const Matrix dots = product(keys.k, q);
      const Matrix relu = dots.cwiseMax(0.0);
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
