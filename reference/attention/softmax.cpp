#include "reference/attention/softmax.h"

#include <algorithm>
#include <cmath>

#include "reference/parallel.h"

namespace attncheck::reference {
namespace {

constexpr int64_t kRowBlock = 128;
constexpr int64_t kKeyBlock = 256;

// Weights below e^-340 count as 0: far below anything a kernel can represent, and their squares stay normal.
constexpr double kNegligible = -340;

KeyRange range_of(const Head& head, int64_t first_row, int64_t rows) {
  KeyRange all{INT64_MAX, 0};
  for (int64_t row = first_row; row < first_row + rows; ++row) {
    const KeyRange range = head.range(row);
    if (range.begin < range.end) all = {std::min(all.begin, range.begin), std::max(all.end, range.end)};
  }
  return all;
}

// Online softmax over blocks of keys. Until finish(), the sums are relative to exp(top).
class RowBlock {
 public:
  RowBlock(const Head& head, int64_t first_row, int64_t rows, Sums sums)
      : head_(head), for_bounds_(sums == Sums::for_bounds), q_(rows, head.head_dim), total_(rows) {
    state_.head = &head;
    state_.first_row = first_row;
    state_.out.setZero(rows, head.head_dim_v);
    state_.top.resize(rows);
    state_.keys.setZero(rows);
    for (int64_t r = 0; r < rows; ++r) {
      head.query(first_row + r, q_.row(r).data());
      state_.top[r] = head.sink(first_row + r);  // the sink is a key whose value is 0
      total_[r] = state_.top[r] == -kInfinity ? 0 : 1;
    }
    if (for_bounds_) {
      state_.magnitudes = state_.squares = state_.out;
      state_.weight_squares = total_;
    }
  }

  void add_keys(int64_t first, int64_t count) {
    if (!load(first, count)) return;
    p_.noalias() = q_ * k_.transpose();
    p_ *= head_.scale;
    if (head_.softcap > 0) p_ = head_.softcap * (p_.array() / head_.softcap).tanh();
    p_ += bias_;
    for (int64_t r = 0; r < p_.rows(); ++r) turn_logits_into_weights(r);
    state_.out.noalias() += p_ * v_;
    if (for_bounds_) {
      v_ = v_.cwiseAbs();
      state_.magnitudes.noalias() += p_ * v_;
      p_ = p_.cwiseAbs2();
      v_ = v_.cwiseAbs2();
      state_.squares.noalias() += p_ * v_;
      state_.weight_squares += p_.array().rowwise().sum();
    }
  }

  const SolvedRows& finish() {
    state_.lse.resize(total_.size());
    for (int64_t r = 0; r < total_.size(); ++r) {
      state_.lse[r] = state_.top[r] + std::log(total_[r]);
      if (total_[r] > 0) rescale(r, 1 / total_[r]);
    }
    return state_;
  }

 private:
  // Keys that no row sees may hold NaN, so they are left as zeros. False if that is all of them.
  bool load(int64_t first, int64_t count) {
    bias_.resize(q_.rows(), count);
    seen_.setZero(count);
    for (int64_t r = 0; r < q_.rows(); ++r) {
      head_.bias(state_.first_row + r, first, {bias_.row(r).data(), static_cast<size_t>(count)});
      const auto visible = (bias_.row(r).array() > -kInfinity).cast<double>();
      state_.keys[r] += visible.sum();
      seen_ += visible.transpose();
    }
    k_.resize(count, head_.head_dim);
    v_.resize(count, head_.head_dim_v);
    for (int64_t j = 0; j < count; ++j) {
      if (seen_[j] > 0) {
        head_.key(first + j, k_.row(j).data());
        head_.value(first + j, v_.row(j).data());
      } else {
        k_.row(j).setZero();
        v_.row(j).setZero();
      }
    }
    v_ *= head_.value_scale;
    return seen_.sum() > 0;
  }

  void turn_logits_into_weights(int64_t r) {
    auto row = p_.row(r).array();
    const double top = std::max(state_.top[r], row.maxCoeff());
    if (top == -kInfinity) {
      row.setZero();
      return;
    }
    if (top > state_.top[r]) rescale(r, std::exp(state_.top[r] - top));
    state_.top[r] = top;
    row = (row - top).max(kNegligible - 1).exp();
    row = (row < std::exp(kNegligible)).select(0.0, row);
    total_[r] += row.sum();
  }

  void rescale(int64_t r, double factor) {
    total_[r] *= factor;
    state_.out.row(r) *= factor;
    if (!for_bounds_) return;
    state_.magnitudes.row(r) *= factor;
    state_.squares.row(r) *= factor * factor;
    state_.weight_squares[r] *= factor * factor;
  }

  const Head& head_;
  bool for_bounds_;
  Matrix q_, k_, v_, bias_, p_;
  Eigen::ArrayXd total_, seen_;
  SolvedRows state_;
};

}  // namespace

void solve(const Problem& problem, Sums sums, const std::function<void(const SolvedRows&)>& take) {
  std::vector<std::pair<const Head*, int64_t>> blocks;
  for (const auto& head : problem.parts) {
    for (int64_t row = 0; row < head->rows; row += kRowBlock) blocks.emplace_back(head.get(), row);
  }
  parallel_for(std::ssize(blocks), [&](int64_t index) {
    const auto [head, first_row] = blocks[index];
    const int64_t rows = std::min(kRowBlock, head->rows - first_row);
    const auto [begin, end] = range_of(*head, first_row, rows);
    RowBlock block(*head, first_row, rows, sums);
    for (int64_t key = begin; key < end; key += kKeyBlock)
      block.add_keys(key, std::min(kKeyBlock, end - key));
    take(block.finish());
  });
}

}  // namespace attncheck::reference
