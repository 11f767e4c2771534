#include "harness/indexer/choice_verdict.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "core/error.h"
#include "harness/element_verdict.h"
#include "harness/error_map.h"
#include "reference/indexer/topk.h"

namespace attncheck {
namespace {

// The n-th largest, counted from 1.
double nth_largest(std::vector<double> values, int64_t n) {
  std::nth_element(values.begin(), values.begin() + (n - 1), values.end(), std::greater<>());
  return values[n - 1];
}

class Row {
 public:
  Row(const TopkArgs& args, const Tensor* radius, const Tensor& indices, int64_t row)
      : args_(args),
        indices_(indices),
        row_(row),
        names_(reference::index_names(args, row)),
        low_(args.window(row)),
        high_(low_),
        columns_(names_.size(), -1) {
    for (int64_t j = 0; radius != nullptr && j < length(); ++j) {
      const double allowed = radius->real(row, args.start(row) + j);
      low_[j] -= allowed;
      high_[j] += allowed;
    }
  }

  int64_t length() const { return std::ssize(names_); }

  Verdict judge() {
    const Verdict form = read_entries();
    return form.failed() || length() <= args_.k ? form : compare_scores();
  }

  // A key is decided if at most k - 1 others can reach it, or at least k must beat it.
  int64_t undecided() const {
    const double surely_in = nth_largest(high_, args_.k + 1);
    const double surely_out = nth_largest(low_, args_.k);
    int64_t count = 0;
    for (int64_t j = 0; j < length(); ++j) count += low_[j] > surely_in || high_[j] < surely_out ? 0 : 1;
    return count;
  }

 private:
  // The count, the padding, the window and repeats.
  Verdict read_entries() {
    std::vector<int64_t> by_name(names_.size());
    std::iota(by_name.begin(), by_name.end(), 0);
    const auto name_of_place = [&](int64_t j) { return names_[j]; };
    if (args_.page_table) std::ranges::sort(by_name, {}, name_of_place);
    const int64_t count = std::min(length(), args_.k);
    for (int64_t column = 0; column < args_.k; ++column) {
      const int64_t name = indices_.integer(row_, column);
      if (column >= count) {
        if (name == -1) continue;
        return wrong(column, fmt::format("the padding -1, since the row has {}", count_of(length(), "key")));
      }
      if (name == -1) {
        return wrong(column, fmt::format("a key, since the row must choose {} of its {}", count, length()));
      }
      const auto found = std::ranges::lower_bound(by_name, name, {}, name_of_place);
      if (found == by_name.end() || names_[*found] != name) return wrong(column, window_text());
      if (columns_[*found] >= 0)
        return wrong(column, fmt::format("another key than indices[{},{}]", row_, columns_[*found]));
      columns_[*found] = column;
    }
    return {};
  }

  Verdict compare_scores() const {
    int64_t worst_chosen = -1;
    int64_t best_omitted = -1;
    for (int64_t j = 0; j < length(); ++j) {
      if (columns_[j] >= 0 && (worst_chosen < 0 || high_[j] < high_[worst_chosen])) worst_chosen = j;
      if (columns_[j] < 0 && (best_omitted < 0 || low_[j] > low_[best_omitted])) best_omitted = j;
    }
    if (low_[best_omitted] <= high_[worst_chosen]) return {};
    return Verdict::failure(
        Fault::wrong, fmt::format("indices[{},{}] is {}, with a score of {}, but {} is left out with {}",
                                  row_, columns_[worst_chosen], names_[worst_chosen],
                                  score_text(worst_chosen), names_[best_omitted], score_text(best_omitted)) +
                          misses_text());
  }

  // How many keys above the cut are missing. It tells a slip at the cut from a buffer that overflowed.
  std::string misses_text() const {
    const double surely_in = nth_largest(high_, args_.k + 1);
    int64_t missed = 0;
    for (int64_t j = 0; j < length(); ++j) missed += columns_[j] < 0 && low_[j] > surely_in ? 1 : 0;
    return missed == 0 ? "" : fmt::format("; the row misses {} of its best {}", missed, args_.k);
  }

  std::string score_text(int64_t j) const {
    if (low_[j] == high_[j]) return fmt::format("{:.9g}", low_[j]);
    return fmt::format("{:.6g} ± {:.2g}", (low_[j] + high_[j]) / 2, (high_[j] - low_[j]) / 2);
  }

  std::string window_text() const {
    if (!args_.page_table) return fmt::format("a key of the row, from {} to {}", names_[0], names_.back());
    return fmt::format("one of the first {} of page_table[{}]", count_of(length(), "slot"),
                       args_.request_of(row_));
  }

  Verdict wrong(int64_t column, const std::string& wanted) const {
    return wrong_element("indices", indices_, {row_, column}, 0, 0, wanted);
  }

  const TopkArgs& args_;
  const Tensor& indices_;
  int64_t row_;
  std::vector<int64_t> names_;
  std::vector<double> low_;
  std::vector<double> high_;
  std::vector<int64_t> columns_;  // where each key was written, or -1
};

}  // namespace

Verdict judge_choice(const TopkArgs& scores, const Tensor* radius, const Tensor& indices) {
  if (scores.tokens() == 0) return {Outcome::weak, Fault::none, "the case has no rows to judge"};
  Verdict verdict;
  std::vector<double> shares(scores.tokens());
  int64_t wrong_rows = 0;
  int64_t contested = 0;
  int64_t undecided = 0;
  for (int64_t i = 0; i < scores.tokens(); ++i) {
    Row row(scores, radius, indices, i);
    const Verdict found = row.judge();
    if (found.failed() && wrong_rows++ == 0) verdict = found;
    if (found.failed()) shares[i] = kInfinity;
    if (radius == nullptr || row.length() <= scores.k) continue;
    contested += row.length();
    undecided += row.undecided();
  }
  if (wrong_rows > 0) {
    verdict.map = ErrorMap::of("indices", {scores.tokens()}, shares);
    verdict.detail += fmt::format("; {} of {}", wrong_rows, count_of(scores.tokens(), "row"));
  } else if (contested > 0) {
    verdict.detail = fmt::format("{} of {} were undecided", undecided, count_of(contested, "key"));
    if (undecided == contested) verdict.outcome = Outcome::weak;
  }
  return verdict;
}

}  // namespace attncheck
