#include "reference/indexer/logit_bound.h"

#include "core/microscaling.h"

namespace attncheck::reference {

using Eigen::ArrayXd;
using Eigen::VectorXd;

namespace {

// Where a block's sum of products of codes, at least 1/4, may underflow once it is multiplied by one scale.
constexpr double kLeastMxfp4Number = 8 * 4 * kTiniest;

// A product of two scales that underflows is lost to a product of two codes.
constexpr double kLargestCodeProduct = e2m1::kLargest * e2m1::kLargest;

// The largest number in each block of MXFP4: a row for each block, and the columns of `sizes`.
Matrix block_peaks(const Matrix& sizes) {
  Matrix peaks(sizes.rows() / kMxfp4Block, sizes.cols());
  for (int64_t b = 0; b < peaks.rows(); ++b)
    peaks.row(b) = sizes.middleRows(b * kMxfp4Block, kMxfp4Block).colwise().maxCoeff();
  return peaks;
}

}  // namespace

KeyBlock::KeyBlock(const IndexLogitsArgs& args, int64_t request, int64_t first, int64_t count)
    : k(count, args.head_dim()), scales(count) {
  for (int64_t j = 0; j < count; ++j) {
    const Slot slot = args.locate(request, first + j);
    args.keys.read(slot, k.row(j).data());
    scales[j] = args.keys.scale(slot);
  }
}

Matrix heads_of(const KeyPages& q, int64_t token) {
  Matrix heads(q.page_size(), q.head_dim());
  for (int64_t h = 0; h < heads.rows(); ++h) q.read({token, h}, heads.row(h).data());
  return heads.transpose();
}

VectorXd vector_of(const Tensor& tensor, int64_t token) {
  VectorXd values(tensor.shape[1]);
  if (values.size() > 0) tensor.read_row(tensor.at(token), values.data());
  return values;
}

ScoringError::ScoringError(int64_t head_dim, const VectorXd& weights, const Arithmetic& arithmetic,
                           const QueryError* error, int64_t token)
    : least_normal(ArrayXd::Constant(weights.size(), arithmetic.least_normal)),
      of_product(VectorXd::Zero(weights.size())) {
  const auto d = static_cast<double>(head_dim);
  const auto heads = static_cast<double>(weights.size());
  // Each addition may truncate. No partial sum exceeds (sum |t| + |x|) / 2, but the x of a span is unknown.
  const bool spans = arithmetic.narrow_span > 0 && arithmetic.narrow_span < head_dim;
  of_aligned = 2 * kEps * (d + 1) + arithmetic.narrow_step * d;
  of_result = (spans ? 2 * kEps * (d + 1) : of_aligned) / 2;
  // One rounding each of a key times its scale and of a product.
  of_terms = of_result + 2 * kEps;
  if (spans) of_terms += arithmetic.narrow_step * static_cast<double>(arithmetic.narrow_span);
  if (error != nullptr) {
    least_normal *= vector_of(error->scales, token).array();
    of_product = vector_of(error->weights, token);
  }
  const VectorXd weight_size = weights.cwiseAbs() + of_product;
  // H additions that may truncate, and the products with the weight and the scale.
  of_product += 2 * kEps * (heads + 2) * weight_size;
  underflow = kTiniest * (d * weight_size.sum() + heads + 1);
}

WorstCaseBound::WorstCaseBound(const Matrix& q, const VectorXd& weights, const Arithmetic& arithmetic,
                               const QueryError* error, int64_t token, LogitsForm form)
    : arithmetic_(arithmetic),
      flush_below_(form.mxfp4 ? kLeastMxfp4Number : arithmetic.flush_below),
      scoring_(q.rows(), weights, arithmetic, error, token),
      weight_size_(weights.cwiseAbs()),
      q_size_(q.cwiseAbs()) {
  const Matrix given = error != nullptr ? heads_of(error->q, token) : Matrix::Zero(q.rows(), q.cols());
  const Matrix flushed = (q_size_.array() < flush_below_).select(q_size_, 0.0);
  q_size_ += given;
  q_error_ = (1 + scoring_.of_result) * given + scoring_.of_terms * q_size_ + flushed;
  const ArrayXd largest = q_size_.colwise().maxCoeff();
  with_small_q_ = (largest > 0).select(scoring_.of_aligned * scoring_.least_normal, 0.0);
  with_small_k_ = scoring_.of_aligned * arithmetic.least_normal * largest;
  if (form.narrow) {  // each product with a weight may be rounded as a dot product is
    scoring_.of_product += arithmetic.partials.relative * (weights.cwiseAbs() + scoring_.of_product);
    scoring_.underflow += arithmetic.partials.absolute * static_cast<double>(weights.size());
  }
  if (!form.mxfp4) return;
  // A matrix unit aligns a code of 0 or 1/2 as 1, which is at most twice the largest code of its block.
  with_blocks_ = 4 * scoring_.of_aligned * block_peaks(q_size_);
  scoring_.underflow *= kLargestCodeProduct;
}

ArrayXd WorstCaseBound::operator()(const KeyBlock& keys, const Matrix& dots) const {
  const Matrix k_size = keys.k.cwiseAbs();
  Matrix spread = product(k_size, q_error_);
  if (flush_below_ > 0) {
    const Matrix flushed = (k_size.array() < flush_below_).select(k_size, 0.0);
    add_product(spread, flushed, q_size_);
  }
  const Rounding& stored = arithmetic_.partials;
  ArrayXd sum(dots.rows());
  ArrayXd aligned(dots.cols());
  for (int64_t j = 0; j < dots.rows(); ++j) {
    const auto x = dots.row(j).transpose().array();
    auto delta = spread.row(j).transpose().array();
    if (with_blocks_.rows() > 0) {
      aligned.setZero();
      for (int64_t b = 0; b < with_blocks_.rows(); ++b) {
        const double peak = k_size.row(j).segment(b * kMxfp4Block, kMxfp4Block).maxCoeff();
        aligned = aligned.max(peak * with_blocks_.row(b).transpose().array());
      }
      delta += aligned;
    } else if (const double largest = k_size.row(j).maxCoeff(); largest > 0) {
      delta += with_small_k_.max(with_small_q_ * std::max(largest, arithmetic_.least_normal));
    }
    delta += scoring_.of_result * x.abs();
    delta += stored.relative * (x.abs() + delta) + stored.absolute;
    const auto highest = (x + delta).max(0.0);
    // The ReLU hides the error of a negative product.
    sum[j] = (highest.min(delta) * weight_size_ + highest * scoring_.of_product.array()).sum();
  }
  return scoring_.scaled(keys, sum);
}

}  // namespace attncheck::reference
