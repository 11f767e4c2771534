#include "harness/ops/attention/state_power.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>
#include <numeric>

#include "core/error.h"
#include "core/parallel.h"

namespace attncheck {
namespace {

using reference::ErrorSource;

constexpr int64_t kMostSampled = 8;     // rows, for the typical allowance
constexpr int64_t kRowsPerSample = 16;  // which keeps the sample's cost below the reference's
constexpr int64_t kMostTried = 64;      // rows of one request, before it counts as undecided

// What most of a bound comes from, and which case would have a smaller one.
std::string explanation(ErrorSource source) {
  const auto declared = [](const char* what, const char* remedy) {
    return fmt::format(
        "{}. A case with fewer keys would decide it, or {} in the contract, if true of the kernel", what,
        remedy);
  };
  switch (source) {
    case ErrorSource::logits:
      return "the rounding of the logits. A case with smaller logits, or fewer keys, would decide it";
    case ErrorSource::additions:
      return "the rounding of the sums. A case whose values do not cancel would decide it";
    case ErrorSource::weights:
      return declared("the rounding of the weights", R"(finer "weights" or a "weight_scale")");
    case ErrorSource::values: return declared("the rounding of the values", R"(a finer "kv")");
    case ErrorSource::narrow_additions:
      return declared("the narrow accumulator",
                      R"(a shorter "accumulator_span" or a longer "accumulator_block")");
    case ErrorSource::value_accumulator:
      return declared("the 16-bit accumulator", R"(a finer "value_accumulator")");
    case ErrorSource::partials: return declared("the rounding of partial outputs", R"(finer "partials")");
    case ErrorSource::states: break;
  }
  return declared("the rounding of stored states", R"(finer "states")");
}

class PowerMeter {
 public:
  PowerMeter(const reference::Expectation& expectation, const reference::Rounding& rounding)
      : e_(expectation), rounding_(rounding), width_(expectation.exact.out.shape[2]), promise_(e_.rows) {
    for (int64_t row = 0; row < e_.rows; ++row) {
      for (int64_t c = 0; c < width_; ++c) promise_[row] = std::max(promise_[row], promise_of(row, c));
      if (promise_[row] > 0) nonzero_.push_back(row);
    }
    // A row that a finite bias hides wholly is padding to a model. It is measured only if there is no other.
    const auto is_hidden = [&](int64_t row) { return e_.hidden[row] != 0; };
    if (std::ranges::all_of(nonzero_, is_hidden)) return;
    if (const auto first = std::ranges::find_if(nonzero_, is_hidden); first != nonzero_.end())
      hidden_ = *first;
    for (const int64_t row : nonzero_) promise_[row] = is_hidden(row) ? 0 : promise_[row];
    std::erase_if(nonzero_, is_hidden);
  }

  void measure(Verdict& verdict, int64_t doubtful) const {
    if (nonzero_.empty()) return;  // zeros are the right answer
    const std::vector<int64_t> rows = sample(doubtful);
    std::vector<Trial> trials(rows.size());
    parallel_for(std::ssize(rows), [&](int64_t i) { trials[i] = try_zeros(rows[i], /*typical=*/true); });
    verdict.typical_bound = median_allowance(trials);

    std::map<int64_t, std::vector<int64_t>> open;  // the rows of each request that is not yet decided
    for (const int64_t row : nonzero_) open[e_.requests[row]].push_back(row);
    for (const Trial& trial : trials) {
      if (trial.rejected) open.erase(e_.requests[trial.row]);
    }
    if (const std::optional<Trial> passed = first_undecided(open)) {
      verdict.outcome = Outcome::weak;
      verdict.only_hidden_rows = e_.hidden[passed->row] != 0;
      verdict.detail = fmt::format("zeros would pass for {}, whose bound comes mostly from {}",
                                   request_name(passed->row), explanation(passed->largest));
    } else if (const auto blunt = std::ranges::find(trials, false, &Trial::rejected); blunt != trials.end()) {
      verdict.detail = "zeros would pass in some rows, such as " + row_name(blunt->row);
    } else if (hidden_ >= 0 && !try_zeros(hidden_, /*typical=*/false).rejected) {
      verdict.detail = "zeros would pass in rows that the bias hides wholly, such as " + row_name(hidden_);
    }
  }

 private:
  struct Trial {
    int64_t row = 0;
    bool rejected = false;  // zeros would fail in this row
    ErrorSource largest = ErrorSource::weights;
    std::vector<double> allowances;  // of some typical channels
  };

  int64_t heads() const { return e_.exact.out.shape[1]; }
  std::string row_name(int64_t row) const { return e_.axes.row_name(row / heads(), row % heads()); }

  // Of the request that this row belongs to.
  std::string request_name(int64_t row) const {
    if (!e_.axes.is_dense()) return fmt::format("{} {}", e_.unit, e_.requests[row]);
    std::vector<int64_t> rows;
    for (int64_t other = 0; other < e_.rows; ++other) {
      if (e_.requests[other] == e_.requests[row]) rows.push_back(other);
    }
    return e_.axes.slice_name(rows, heads());
  }

  // The share of the cheap allowance that a 0 would take. It is 0 where that is the right answer.
  double promise_of(int64_t row, int64_t c) const {
    const double excess = std::abs(e_.exact.out_row(row)[c]) - rounding_.absolute;
    return excess > 0 ? excess / e_.least.out_row(row)[c] : 0;
  }

  // In the channels where zeros are likeliest to fail, and if `typical`, in some that are evenly spread.
  Trial try_zeros(int64_t row, bool typical) const {
    const int64_t likely = typical ? 1 : std::min(width_, reference::kChannelsForFree);
    std::vector<int64_t> channels(width_);
    std::iota(channels.begin(), channels.end(), 0);
    std::ranges::partial_sort(channels, channels.begin() + likely, std::greater{},
                              [&](int64_t c) { return promise_of(row, c); });
    channels.resize(likely);
    const int64_t spread = typical ? std::min(width_, reference::kChannelsForFree - 1) : 0;
    for (int64_t i = 0; i < spread; ++i) channels.push_back(i * width_ / spread);

    const reference::RowBound bound = e_.bound(row, channels);
    Trial trial{.row = row, .largest = bound.largest};
    for (int64_t i = 0; i < std::ssize(channels); ++i) {
      const double exact = e_.exact.out_row(row)[channels[i]];
      const double allowed = bound.out[i].toward(-exact);
      trial.rejected = trial.rejected || std::abs(exact) > allowed + rounding_.absolute;
      if (i >= likely) trial.allowances.push_back(allowed + rounding_.at(exact));
    }
    return trial;
  }

  // The row least likely to reject zeros, and others spread by the golden ratio, which favours no token or
  // head.
  std::vector<int64_t> sample(int64_t doubtful) const {
    std::vector<int64_t> rows{std::ranges::min(nonzero_, {}, [&](int64_t row) { return promise_[row]; })};
    if (doubtful >= 0 && doubtful != rows[0] && promise_[doubtful] > 0) rows.push_back(doubtful);
    while (std::ssize(rows) < std::min(kMostSampled, std::ssize(nonzero_) / kRowsPerSample)) {
      const double place = std::fmod(static_cast<double>(rows.size()) * std::numbers::phi, 1.0);
      rows.push_back(nonzero_[static_cast<size_t>(place * static_cast<double>(nonzero_.size()))]);
    }
    return rows;
  }

  static double median_allowance(const std::vector<Trial>& trials) {
    std::vector<double> all;
    for (const Trial& trial : trials) all.insert(all.end(), trial.allowances.begin(), trial.allowances.end());
    const auto median = all.begin() + std::ssize(all) / 2;
    std::ranges::nth_element(all, median);
    return *median;
  }

  // Tries the most promising rows of a request, until one rejects zeros. If none does, gives the first.
  Trial try_request(std::vector<int64_t>& rows) const {
    const int64_t count = std::min(kMostTried, std::ssize(rows));
    std::ranges::partial_sort(rows, rows.begin() + count, std::greater{},
                              [&](int64_t row) { return promise_[row]; });
    Trial first = try_zeros(rows[0], /*typical=*/false);
    for (int64_t i = 1; !first.rejected && i < count && promise_[rows[i]] > 1; ++i)
      first.rejected = try_zeros(rows[i], /*typical=*/false).rejected;
    return first;
  }

  std::optional<Trial> first_undecided(std::map<int64_t, std::vector<int64_t>>& open) const {
    std::vector<std::vector<int64_t>*> requests;
    for (auto& request : open) requests.push_back(&request.second);
    std::vector<Trial> trials(requests.size());
    parallel_for(std::ssize(requests), [&](int64_t i) { trials[i] = try_request(*requests[i]); });
    const auto passed = std::ranges::find(trials, false, &Trial::rejected);
    return passed == trials.end() ? std::nullopt : std::optional(*passed);
  }

  const reference::Expectation& e_;
  reference::Rounding rounding_;
  int64_t width_;
  std::vector<double> promise_;   // the largest promise_of() in each row
  std::vector<int64_t> nonzero_;  // the rows whose right answer is not zeros
  int64_t hidden_ = -1;           // the first row that was left out of those
};

}  // namespace

void measure_power(Verdict& verdict, const reference::Expectation& expectation,
                   const reference::Rounding& out_rounding, int64_t doubtful) {
  PowerMeter(expectation, out_rounding).measure(verdict, doubtful);
}

}  // namespace attncheck
