#include "reference/indexer/index_logits.h"

#include "core/parallel.h"
#include "reference/indexer/noise_bound.h"

namespace attncheck::reference {
namespace {

using Eigen::ArrayXd;
using Eigen::VectorXd;

constexpr int64_t kBlock = 96;  // keys at a time

// Both bounds hold. Few heads favour the worst case, and many the statistical bound. To save time, a row
// keeps only the one that is narrower on its first keys.
class RowBound {
 public:
  RowBound(const Matrix& q, const VectorXd& weights, const Arithmetic& arithmetic, const QueryError* error,
           int64_t token, int64_t logits, LogitsForm form)
      : worst_(std::in_place, q, weights, arithmetic, error, token, form) {
    if (error != nullptr && error->noise != nullptr)
      noise_.emplace(q, weights, arithmetic, *error, token, logits);
  }

  ArrayXd operator()(const KeyBlock& keys, const Matrix& dots) {
    if (!noise_) return (*worst_)(keys, dots);
    if (!worst_) return (*noise_)(keys, dots);
    const ArrayXd worst = (*worst_)(keys, dots);
    const ArrayXd noise = (*noise_)(keys, dots);
    if (noise.sum() < worst.sum()) {
      worst_.reset();
    } else {
      noise_.reset();
    }
    return worst.min(noise);
  }

 private:
  std::optional<WorstCaseBound> worst_;
  std::optional<NoiseBound> noise_;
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
  const LogitsForm form{a.is_mxfp4(), a.out_dtype != DType::f32};
  parallel_for(a.tokens(), [&](int64_t token) {
    const auto [request, begin, end] = windows[token];
    if (begin == end) return;
    const Matrix q = heads_of(a.queries(), token);
    const VectorXd weights = vector_of(a.weights, token);
    std::optional<RowBound> bound;
    if (arithmetic != nullptr)
      bound.emplace(q, weights, *arithmetic, error, token, logits.value.numel(), form);
    for (int64_t first = begin; first < end; first += kBlock) {
      const KeyBlock keys(a, request, first, std::min(kBlock, end - first));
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
