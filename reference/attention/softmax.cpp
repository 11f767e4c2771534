#include "reference/attention/softmax.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "core/parallel.h"
#include "reference/exponential.h"

namespace attncheck::reference {
namespace {

using Eigen::ArrayXd;

constexpr int64_t kRowBlock = 144;

// A thin block does so little with a key that memory sets its pace. It takes no more keys at a time than the
// first-level cache holds, and keeps in step with its neighbours, whose keys are likely in the same pages.
constexpr int64_t kThin = 8;
constexpr int64_t kMostInStep = 8;

int64_t key_block(int64_t rows) { return rows <= kThin ? 16 : 96; }

// In chunks, which Eigen unrolls.
template <class Change>
void change_in_place(Eigen::Map<Matrix>& matrix, Change change) {
  constexpr int64_t kChunk = 16;
  Eigen::Map<ArrayXd> all(matrix.data(), matrix.size());
  for (int64_t i = 0; i + kChunk <= all.size(); i += kChunk)
    all.segment<kChunk>(i) = change(all.segment<kChunk>(i));
  all.tail(all.size() % kChunk) = change(all.tail(all.size() % kChunk));
}

struct Rows {
  const Head* head;
  int64_t first;
  int64_t count;
};

// Consecutive keys, which a block holds from its row `at` on.
struct Piece {
  KeyRange keys;
  int64_t at;

  int64_t count() const { return keys.end - keys.begin; }
};

// Online softmax over blocks of keys. Until finish(), the sums are relative to exp(top), and lack the values'
// scale. Logits and weights have a row for each key and a column for each query, padded to whole vectors.
class RowBlock {
 public:
  RowBlock(const Head& head, int64_t first_row, int64_t rows, Sums sums, ArrayXd& scratch)
      : head_(head),
        rows_(rows),
        for_bounds_(sums == Sums::for_bounds),
        q_(Matrix::Zero(head.head_dim, round_up(rows, kLanes))),
        numbers_(scratch),
        top_(ArrayXd::Zero(q_.cols())),
        total_(top_) {
    numbers_.resize(std::max(numbers_.size(), key_block(rows) * std::max(head.head_dim, head.head_dim_v)));
    state_.head = &head;
    state_.first_row = first_row;
    state_.out.setZero(rows, head.head_dim_v);
    state_.keys.setZero(rows);
    KeyRange hull{INT64_MAX, 0};
    for (int64_t r = 0; r < rows; ++r) {
      head.query(first_row + r, numbers_.data());
      q_.col(r) = numbers_.head(head.head_dim);
      top_[r] = head.sink(first_row + r);  // the sink is a key whose value is 0
      total_[r] = top_[r] == -kInfinity ? 0 : 1;
      const auto [begin, end] = head.range(first_row + r);
      if (begin < end) hull = {std::min(hull.begin, begin), std::max(hull.end, end)};
      all_ = {std::max(all_.begin, begin), std::min(all_.end, end)};
    }
    if (hull.begin < hull.end) left_ = head.rows_alike > 0 ? head.runs(first_row) : std::vector{hull};
    if (for_bounds_) {
      state_.magnitudes = state_.squares = state_.out;
      state_.weight_squares = total_;
    }
  }

  // Takes the next block of keys. False if there was none.
  bool advance() {
    block_.clear();
    count_ = 0;
    while (next_ < left_.size() && count_ < key_block(rows_)) {
      KeyRange& run = left_[next_];
      const int64_t end = std::min(run.end, run.begin + key_block(rows_) - count_);
      block_.push_back({{std::exchange(run.begin, end), end}, count_});
      count_ += block_.back().count();
      if (run.begin == run.end) ++next_;
    }
    if (count_ > 0) add_keys();
    return count_ > 0;
  }

  const SolvedRows& finish() {
    state_.top = top_.head(rows_);
    state_.lse.resize(rows_);
    for (int64_t r = 0; r < rows_; ++r) {
      state_.lse[r] = top_[r] + std::log(total_[r]);
      if (total_[r] > 0) rescale(r, 1 / total_[r]);
    }
    if (head_.value_scale != 1) {
      state_.out *= head_.value_scale;
      state_.magnitudes *= std::abs(head_.value_scale);
      state_.squares *= head_.value_scale * head_.value_scale;
    }
    return state_;
  }

 private:
  void add_keys() {
    find_visible();
    if (seen_.empty()) return;
    p_.setZero(count_, q_.cols());
    add_product(p_, load(&Head::keys, head_.head_dim), q_);
    p_ *= head_.scale;
    auto unpadded = p_.leftCols(rows_);
    if (head_.softcap > 0) unpadded = head_.softcap * (unpadded.array() / head_.softcap).tanh();
    if (biased_) unpadded += bias_.transpose();
    turn_logits_into_weights();
    auto v = load(&Head::values, head_.head_dim_v);
    add_product(state_.out, unpadded.transpose(), v);
    if (for_bounds_) {
      change_in_place(v, [](const auto& x) { return x.abs(); });
      add_product(state_.magnitudes, unpadded.transpose(), v);
      p_ = p_.cwiseAbs2();
      change_in_place(v, [](const auto& x) { return x.square(); });
      add_product(state_.squares, unpadded.transpose(), v);
      add_weights(state_.weight_squares);
    }
  }

  // Sets the biases, unless all are 0, and the runs of keys that some row sees.
  void find_visible() {
    biased_ = !head_.is_plain() || block_[0].keys.begin < all_.begin || block_.back().keys.end > all_.end;
    if (!biased_) {
      state_.keys += static_cast<double>(count_);
      seen_ = block_;
      return;
    }
    bias_.resize(rows_, count_);
    const double hiding = head_.has_bias ? kHidingBias : -kInfinity;
    for (int64_t r = 0; r < rows_; ++r) {
      for (const Piece& piece : block_)
        head_.bias(state_.first_row + r, piece.keys.begin,
                   {&bias_(r, piece.at), static_cast<size_t>(piece.count())});
      state_.keys[r] += static_cast<double>((bias_.row(r).array() > hiding).count());
    }
    seen_.clear();
    for (const Piece& piece : block_) {
      for (int64_t j = piece.keys.begin, at = piece.at; j < piece.keys.end; ++j, ++at) {
        if (!(bias_.col(at).array() > -kInfinity).any()) continue;
        if (seen_.empty() || seen_.back().keys.end < j) seen_.push_back({{j, j}, at});
        ++seen_.back().keys.end;
      }
    }
  }

  // Keys that no row sees may hold NaN, so they are left as zeros.
  Eigen::Map<Matrix> load(void (Head::*read)(KeyRange, double*) const, int64_t width) {
    Eigen::Map<Matrix> loaded(numbers_.data(), count_, width);
    if (biased_ && seen_[0].count() < count_) loaded.setZero();
    for (const Piece& piece : seen_) (head_.*read)(piece.keys, loaded.row(piece.at).data());
    return loaded;
  }

  void turn_logits_into_weights() {
    for (int64_t first = 0; first < p_.cols(); first += kLanes) {
      auto logits = p_.middleCols<kLanes>(first).array();
      Lanes top = top_.segment<kLanes>(first);
      for (int64_t j = 0; j < p_.rows(); ++j) top = top.max(logits.row(j));
      for (int64_t r = first; r < std::min(first + kLanes, rows_); ++r) {
        if (top[r - first] > top_[r]) rescale(r, std::exp(top_[r] - top[r - first]));
      }
      top_.segment<kLanes>(first) = top;
      top = top.max(std::numeric_limits<double>::lowest());  // for a row that has seen nothing yet
      for (int64_t j = 0; j < p_.rows(); ++j) logits.row(j) -= top;
    }
    exponentiate({p_.data(), static_cast<size_t>(p_.size())});
    add_weights(total_);
  }

  void add_weights(ArrayXd& totals) const {
    for (int64_t first = 0; first < p_.cols(); first += kLanes) {
      Lanes sum = Lanes::Zero();
      for (int64_t j = 0; j < p_.rows(); ++j) sum += p_.block<1, kLanes>(j, first).array();
      totals.segment<kLanes>(first) += sum;
    }
  }

  void rescale(int64_t r, double factor) {
    total_[r] *= factor;
    state_.out.row(r) *= factor;
    if (!for_bounds_) return;
    state_.magnitudes.row(r) *= factor;
    state_.squares.row(r) *= factor * factor;
    state_.weight_squares[r] *= factor * factor;
  }

  using Lanes = Eigen::Array<double, 1, kLanes>;

  const Head& head_;
  int64_t rows_;
  bool for_bounds_;
  std::vector<KeyRange>
      left_;  // from `next_` on, what is left of the rows' runs, or of the hull of their ranges
  size_t next_ = 0;
  KeyRange all_{0, INT64_MAX};  // the intersection of the rows' ranges
  std::vector<Piece> block_;
  int64_t count_ = 0;  // the keys in that
  Matrix q_;           // a column for each query
  ArrayXd& numbers_;   // a block's keys, and then its values
  ArrayXd top_, total_;
  Matrix bias_, p_;
  bool biased_ = false;
  std::vector<Piece> seen_;
  SolvedRows state_;
};

// Which blocks share a task has no effect on their results.
std::vector<std::vector<Rows>> tasks_of(const Problem& problem) {
  const int64_t in_step =
      std::clamp<int64_t>(std::ssize(problem.parts) / (4 * thread_count()), 1, kMostInStep);
  std::vector<std::vector<Rows>> tasks;
  for (const auto& head : problem.parts) {
    const int64_t alike = head->rows_alike > 0 ? head->rows_alike : head->rows;
    for (int64_t row = 0; row < head->rows; row += tasks.back().back().count) {
      const bool joins = head->rows <= kThin && !tasks.empty() && tasks.back()[0].head->rows <= kThin &&
                         std::ssize(tasks.back()) < in_step;
      if (!joins) tasks.emplace_back();
      tasks.back().push_back({head.get(), row, std::min(kRowBlock, alike - row % alike)});
    }
  }
  return tasks;
}

}  // namespace

void solve(const Problem& problem, Sums sums, const std::function<void(const SolvedRows&)>& take) {
  const std::vector<std::vector<Rows>> tasks = tasks_of(problem);
  parallel_for(std::ssize(tasks), [&](int64_t task) {
    ArrayXd scratch;
    std::vector<RowBlock> blocks;
    blocks.reserve(tasks[task].size());
    for (const Rows& rows : tasks[task])
      blocks.emplace_back(*rows.head, rows.first, rows.count, sums, scratch);
    for (bool busy = true; busy;) {
      busy = false;
      for (RowBlock& block : blocks) busy = block.advance() || busy;
    }
    for (RowBlock& block : blocks) take(block.finish());
  });
}

}  // namespace attncheck::reference
