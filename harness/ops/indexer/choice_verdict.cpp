#include "harness/ops/indexer/choice_verdict.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <numeric>
#include <span>

#include "core/error.h"
#include "core/parallel.h"
#include "harness/judge/element_verdict.h"
#include "harness/types/error_map.h"
#include "reference/indexer/topk.h"

namespace attncheck {
namespace {

using reference::nth_largest;

struct OpenKeys {
  int64_t count = 0;
  int64_t exchangeable = 0;  // the most chosen keys that omitted ones could replace
};

class Row {
 public:
  Row(const TopkArgs& args, const Tensor* radius, const Tensor& indices, int64_t row)
      : args_(args),
        indices_(indices),
        row_(row),
        name_of_token_(args, row),
        low_(args.window(row)),
        raised_(radius != nullptr ? low_ : std::vector<double>{}),
        high_(radius != nullptr ? raised_ : low_),
        columns_(low_.size(), -1) {
    for (int64_t j = 0; radius != nullptr && j < length(); ++j) {
      const double allowed = radius->real(row, args.start(row) + j);
      low_[j] -= allowed;
      raised_[j] += allowed;
    }
    if (!args.page_table) return;
    slots_ = reference::index_names(args, row);
    by_slot_.resize(slots_.size());
    std::iota(by_slot_.begin(), by_slot_.end(), 0);
    std::ranges::sort(by_slot_, {}, [&](int64_t j) { return slots_[j]; });
  }

  int64_t length() const { return std::ssize(low_); }

  Verdict judge(OpenGroup open_group) {
    const Verdict form = read_entries(open_group);
    return form.failed() || length() <= args_.k ? form : compare_scores();
  }

  // A key is open unless at most k - 1 others can reach it, or at least k must beat it.
  OpenKeys open_keys() const {
    const double surely_in = score_to_beat();
    const double surely_out = nth_largest(low_, args_.k);
    std::vector<double> chosen;
    std::vector<double> omitted;
    for (int64_t j = 0; j < length(); ++j) {
      if (low_[j] > surely_in || high_[j] < surely_out) continue;
      columns_[j] >= 0 ? chosen.push_back(low_[j]) : omitted.push_back(high_[j]);
    }
    std::ranges::sort(chosen);
    std::ranges::sort(omitted, std::greater{});
    return {std::ssize(chosen) + std::ssize(omitted),
            std::ranges::mismatch(chosen, omitted, std::less_equal{}).in1 - chosen.begin()};
  }

 private:
  double score_to_beat() const { return nth_largest({high_.begin(), high_.end()}, args_.k + 1); }

  int64_t name_of(int64_t j) const { return name_of_token_(j * args_.expand); }

  // Or -1, if no key of the row has that name.
  int64_t place_of(int64_t name) const {
    if (!args_.page_table) {
      const int64_t token = name - name_of(0);
      return token >= 0 && token % args_.expand == 0 && token / args_.expand < length() ? token / args_.expand
                                                                                        : -1;
    }
    const auto found = std::ranges::lower_bound(by_slot_, name, {}, [&](int64_t j) { return slots_[j]; });
    return found != by_slot_.end() && slots_[*found] == name ? *found : -1;
  }

  // The count, the window and repeats; and then what follows from the chosen places.
  Verdict read_entries(OpenGroup open_group) {
    const int64_t count = args_.chosen(row_);
    std::vector<int64_t> places;
    for (int64_t column = 0; column < count * args_.expand; column += args_.expand) {
      const int64_t name = indices_.integer(row_, column);
      if (name == -1) {
        return wrong(column, fmt::format("a key, since the row must choose {} of its {}", count, length()));
      }
      const int64_t j = place_of(name);
      if (j < 0) return wrong(column, window_text());
      if (columns_[j] >= 0)
        return wrong(column, fmt::format("another key than indices[{},{}]", row_, columns_[j]));
      columns_[j] = static_cast<int32_t>(column);
      places.push_back(j);
    }
    const int64_t gap = open_group == OpenGroup::fixed ? (args_.k - count) * args_.expand : 0;
    return compare_entries(reference::listed_tokens(args_, row_, places), gap);
  }

  // `gap` columns of padding stand before the open group.
  Verdict compare_entries(const std::vector<int64_t>& listed, int64_t gap) const {
    const int64_t grouped = args_.chosen(row_) * args_.expand;
    for (int64_t column = 0; column < args_.width(); ++column) {
      const bool is_open = column >= grouped;
      const int64_t entry = is_open ? column - gap : column;
      const bool is_padding = is_open && (entry < grouped || entry >= std::ssize(listed));
      if (indices_.integer(row_, column) == (is_padding ? -1 : listed[entry])) continue;
      if (is_padding) {
        return wrong(column, fmt::format("the padding -1, since the row has {}",
                                         args_.expand > 1 ? count_of(std::ssize(listed), "token") + " to list"
                                                          : count_of(length(), "key")));
      }
      return wrong(column, fmt::format("{}, token {} of {} group", listed[entry], column % args_.expand,
                                       is_open ? "the open" : "its"));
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
        FailureKind::wrong,
        fmt::format("indices[{},{}] is {}, with a score of {}, but {} is left out with {}", row_,
                    columns_[worst_chosen], name_of(worst_chosen), score_text(worst_chosen),
                    name_of(best_omitted), score_text(best_omitted)) +
            misses_text());
  }

  // How many keys above the cut are missing. It tells a slip at the cut from a buffer that overflowed.
  std::string misses_text() const {
    const double surely_in = score_to_beat();
    int64_t missed = 0;
    for (int64_t j = 0; j < length(); ++j) missed += columns_[j] < 0 && low_[j] > surely_in ? 1 : 0;
    return missed == 0 ? "" : fmt::format("; the row misses {} of its best {}", missed, args_.k);
  }

  std::string score_text(int64_t j) const {
    if (low_[j] == high_[j]) return fmt::format("{:.9g}", low_[j]);
    return fmt::format("{:.6g} ± {:.2g}", (low_[j] + high_[j]) / 2, (high_[j] - low_[j]) / 2);
  }

  std::string window_text() const {
    if (args_.expand > 1)
      return fmt::format("the first token of one of the row's {}", count_of(length(), "group"));
    if (!args_.page_table)
      return fmt::format("a key of the row, from {} to {}", name_of(0), name_of(length() - 1));
    return fmt::format("one of the first {} of page_table[{}]", count_of(length(), "slot"),
                       args_.request_of(row_));
  }

  Verdict wrong(int64_t column, const std::string& wanted) const {
    return wrong_element("indices", indices_, {row_, column}, 0, 0, wanted);
  }

  const TopkArgs& args_;
  const Tensor& indices_;
  int64_t row_;
  reference::TokenNames name_of_token_;
  std::vector<int64_t> slots_;    // of the keys, if there is a page table
  std::vector<int64_t> by_slot_;  // the keys, in the order of those
  std::vector<double> low_;
  std::vector<double> raised_;    // only if the scores have a radius
  std::span<const double> high_;  // those, or else the low ones
  std::vector<int32_t> columns_;  // where each key was written, or -1
};

}  // namespace

Verdict judge_choice(const TopkArgs& scores, const Tensor* radius, const Tensor& indices,
                     OpenGroup open_group) {
  std::vector<Verdict> rows(scores.tokens());
  std::atomic<int64_t> contested = 0;
  std::vector<OpenKeys> open(scores.tokens());
  parallel_for(scores.tokens(), [&](int64_t i) {
    Row row(scores, radius, indices, i);
    rows[i] = row.judge(open_group);
    if (radius == nullptr || row.length() <= scores.k) return;
    contested += row.length();
    open[i] = row.open_keys();
  });
  Verdict verdict;
  std::vector<double> shares(scores.tokens());
  int64_t wrong_rows = 0;
  for (int64_t i = 0; i < scores.tokens(); ++i) {
    if (!rows[i].failed()) continue;
    if (wrong_rows++ == 0) verdict = rows[i];
    shares[i] = kInfinity;
  }
  if (wrong_rows > 0) {
    verdict.map = ErrorMap::of("indices", {scores.tokens()}, shares);
    verdict.detail += fmt::format("; {} of {}", wrong_rows, count_of(scores.tokens(), "row"));
  } else if (contested > 0) {
    int64_t count = 0;
    for (const OpenKeys& row : open) count += row.count;
    verdict.detail = fmt::format("{} of {} were open", count, count_of(contested, "key"));
    if (const int64_t most = std::ranges::max(open, {}, &OpenKeys::exchangeable).exchangeable; most > 0) {
      verdict.detail += fmt::format(
          ", so {} of a row's {} could be wrong; more of the kernel's intermediates would decide them", most,
          scores.k);
    }
  }
  return verdict;
}

std::optional<int64_t> request_with_any_choice(const TopkArgs& scores, const Tensor& radius) {
  std::map<int64_t, bool> decided;  // of each request that has a wrong choice
  for (int64_t row = 0; row < scores.tokens(); ++row) {
    const int64_t request = scores.request_of(row);
    if (scores.lengths.integer(row) <= scores.k || (decided.contains(request) && decided[request])) continue;
    const std::vector<double> centres = scores.window(row);
    if (std::ranges::adjacent_find(centres, std::not_equal_to()) == centres.end()) continue;
    // A choice fails if it omits one key and takes another whose interval lies wholly lower.
    double highest_low = -kInfinity;
    double lowest_high = kInfinity;
    for (int64_t j = 0; j < std::ssize(centres) && highest_low <= lowest_high; ++j) {
      const double allowed = radius.real(row, scores.start(row) + j);
      highest_low = std::max(highest_low, centres[j] - allowed);
      lowest_high = std::min(lowest_high, centres[j] + allowed);
    }
    decided[request] = highest_low > lowest_high;
  }
  const auto open = std::ranges::find_if(decided, [](const auto& request) { return !request.second; });
  return open == decided.end() ? std::nullopt : std::optional(open->first);
}

}  // namespace attncheck
