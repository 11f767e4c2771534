#include "reference/indexer/block_scores.h"

#include "core/parallel.h"
#include "reference/product.h"

namespace attncheck::reference {
namespace {

constexpr int64_t kScoredKeys = 96;   // at a time
constexpr int64_t kScoredRows = 128;  // that share one reading of the keys

// Neighbouring tokens of one request.
struct TokenRun {
  int64_t first;
  int64_t end;
};

std::vector<TokenRun> token_runs(const BlockScoresArgs& a) {
  const int64_t most = ceil_div(kScoredRows, a.heads());
  std::vector<TokenRun> runs;
  for (int64_t b = 0; b < a.requests.paging.batch; ++b) {
    const int64_t end = a.requests.cu_seqlens_q.integer(b + 1);
    const int64_t with_keys = std::min(a.requests.queries(b), a.requests.paging.keys(b));
    for (int64_t t = end - with_keys; t < end; t += most) runs.push_back({t, std::min(t + most, end)});
  }
  return runs;
}

// How far scale * <q, k> may be off. `q` has a column for each row of the output, and `k` a row for each key.
Matrix score_errors(const Matrix& k, const Matrix& q, const Matrix& scores, double scale,
                    const Arithmetic& a) {
  const auto d = static_cast<double>(q.rows());
  const double factor = std::abs(scale);
  // An operand may be rounded, with or without the scale, and is lost whole if it is then subnormal.
  const auto operand_error = [&](const Matrix& size, const Rounding& rounding) -> Matrix {
    const double least = factor > 0 ? std::max(1.0, 1 / factor) : 1;
    const auto rounded = rounding.relative * size.array() + rounding.absolute * least;
    return (size.array() < a.flush_below * least).select(size.array(), rounded);
  };
  const Matrix q_error = operand_error(q.cwiseAbs(), a.query);
  const Matrix k_error = operand_error(k.cwiseAbs(), a.kv);
  const Matrix q_most = q.cwiseAbs() + q_error;
  const Matrix k_size = k.cwiseAbs();

  const Matrix by_key = q_error + a.gamma(d) * q_most;
  Matrix errors = product(k_size, by_key);
  if (a.kv.rounds() || a.flush_below > 0) {
    const Matrix by_key_error = (1 + a.gamma(d)) * q_most;
    add_product(errors, k_error, by_key_error);
  }
  // A matrix unit aligns a term with a subnormal factor as if that factor were the least normal number.
  const Eigen::RowVectorXd q_top = q_most.colwise().maxCoeff().cwiseMax(a.least_normal);
  for (int64_t j = 0; j < errors.rows(); ++j)
    errors.row(j) += a.gamma(d) * a.least_normal * q_top.cwiseMax(k_size.row(j).maxCoeff());
  errors = factor * errors.array() + kTiniest * (d + 1) * std::max(factor, 1.0);
  // The dot product may be stored as `partials`, and so may its product with the scale.
  const double twice = a.partials.relative * (2 + a.partials.relative);
  return errors.array() + twice * (scores.array().abs() + errors.array()) +
         a.partials.absolute * (1 + 2 * factor);
}

class RunScorer {
 public:
  RunScorer(const BlockScoresArgs& args, const std::vector<KeyWindow>& windows, TokenRun run)
      : a_(args), windows_(windows), run_(run) {
    Matrix rows = Matrix::Zero(round_up(this->rows(), kLanes), a_.head_dim());
    for (int64_t r = 0; r < this->rows(); ++r)
      a_.q.read_row(a_.q.at(run.first + r / a_.heads(), r % a_.heads()), rows.row(r).data());
    q_ = rows.transpose();
  }

  void score(const Bounded& result, const Arithmetic* arithmetic) const {
    const KeyWindow& last = windows_[run_.end - 1];
    Matrix best = Matrix::Constant(a_.valid_columns(last.end), rows(), -kInfinity);
    Matrix highest = arithmetic != nullptr ? best : Matrix();
    Matrix k;
    for (int64_t first = 0; first < last.end; first += kScoredKeys) {
      k.resize(std::min(kScoredKeys, last.end - first), a_.head_dim());
      for (int64_t j = 0; j < k.rows(); ++j)
        a_.k_cache.read_row(a_.key(last.request, first + j), k.row(j).data());
      const Matrix scores = a_.scale * product(k, q_);
      take_largest(best, scores, first);
      if (arithmetic != nullptr)
        take_largest(highest, scores + score_errors(k, q_, scores, a_.scale, *arithmetic), first);
    }
    write(result.value, best, kInfinity);
    if (arithmetic != nullptr) write(result.bound, highest - best, kNaN);
  }

 private:
  int64_t rows() const { return (run_.end - run_.first) * a_.heads(); }

  // Each token sees one key more than the one before it, so a key is seen by the last rows.
  void take_largest(Matrix& best, const Matrix& scores, int64_t first_key) const {
    for (int64_t j = 0; j < scores.rows(); ++j) {
      const int64_t key = first_key + j;
      const int64_t blind = std::max<int64_t>(key + 1 - windows_[run_.first].end, 0) * a_.heads();
      auto seen = best.row(key / a_.block).tail(rows() - blind);
      seen = seen.cwiseMax(scores.row(j).segment(blind, rows() - blind));
    }
  }

  void write(const Tensor& target, const Matrix& by_block, double if_forced) const {
    for (int64_t r = 0; r < rows(); ++r) {
      const int64_t token = run_.first + r / a_.heads();
      const int64_t keys = windows_[token].end;
      for (int64_t c = 0; c < a_.valid_columns(keys); ++c)
        target.write(target.at(token, r % a_.heads(), c), a_.is_forced(c, keys) ? if_forced : by_block(c, r));
    }
  }

  const BlockScoresArgs& a_;
  const std::vector<KeyWindow>& windows_;
  TokenRun run_;
  Matrix q_;  // [d, rows], and columns of zeros
};

Bounded score_blocks(const BlockScoresArgs& a, const Arithmetic* arithmetic) {
  const Shape shape{a.tokens(), a.heads(), a.columns()};
  Bounded scores{Tensor::full(DType::f64, shape, -kInfinity),
                 arithmetic != nullptr ? Tensor::full(DType::f64, shape, kNaN) : Tensor{}};
  const std::vector<KeyWindow> windows = a.windows();
  const std::vector<TokenRun> runs = token_runs(a);
  parallel_for(std::ssize(runs),
               [&](int64_t i) { RunScorer(a, windows, runs[i]).score(scores, arithmetic); });
  return scores;
}

}  // namespace

Tensor block_scores(const BlockScoresArgs& args) { return score_blocks(args, nullptr).value; }

Bounded block_scores(const BlockScoresArgs& args, const Arithmetic& arithmetic) {
  return score_blocks(args, &arithmetic);
}

}  // namespace attncheck::reference
