// Every row is first held to the cheap allowance. The whole bound is computed for the rows that exceed it,
// for the worst few of the others, and for as many as it takes to show that the case is not weak.
#include "harness/ops/attention/state_verdict.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "core/error.h"
#include "core/parallel.h"
#include "harness/judge/element_verdict.h"
#include "harness/types/error_map.h"

namespace attncheck {
namespace {

using reference::Expectation;
using reference::RowBound;

constexpr int64_t kBatch = 8;              // rows whose bounds are computed together
constexpr int64_t kRowsAfterFailure = 64;  // then the count of wrong elements is a lower bound

// To sharpen the reported share, one row in this many may be examined, and every row that is a close call.
constexpr double kCloseCall = 0.75;
constexpr int64_t kSharpening = 32;

// The worst element of some rows. Channel `width` is the LSE.
struct Finding {
  double share = 0;
  int64_t row = 0;
  int64_t channel = 0;
  double allowed = 0;
  int64_t wrong = 0;

  void add(const Finding& other) {
    const int64_t total = wrong + other.wrong;
    if (other.share > share) *this = other;
    wrong = total;
  }
};

class StateJudge {
 public:
  StateJudge(const Expectation& expectation, const Tensors& actual, const Contract& contract,
             const reference::Rounding& rounding)
      : e_(expectation),
        conventions_(contract.conventions),
        rounding_(rounding),
        heads_(expectation.exact.out.shape[1]),
        width_(expectation.exact.out.shape[2]),
        out_(actual.at("out")),
        lse_(actual.contains("lse") ? &actual.at("lse") : nullptr),
        out_limit_(largest(format_of(out_.dtype))) {}

  Verdict verdict() const {
    if (e_.rows == 0) return {Outcome::weak, FailureKind::none, "the case has no rows to judge"};
    std::vector<double> cheap(e_.rows);
    std::vector<double> squared_errors(e_.rows);
    for_rows([&](int64_t row) {
      cheap[row] = examine(row, e_.least.out_row(row), e_.least.lse_row(row), &squared_errors[row]).share;
    });
    const std::vector<int64_t> order = descending(cheap);
    std::vector<double> shares = cheap;  // exact for the rows that are examined
    Finding worst;
    std::optional<int64_t> excused;  // a row beyond the cheap allowance whose bound would pass even zeros
    int64_t done = 0;
    for (; done < e_.rows; done = std::min(e_.rows, done + kBatch)) {
      const double next = cheap[order[done]];
      const bool decides = next > 1 && (worst.wrong == 0 || done < kRowsAfterFailure);
      const bool sharpens = next > worst.share && (next > kCloseCall || done <= e_.rows / kSharpening);
      if (!decides && !sharpens) break;
      const std::vector<RowBound> bounds = bounds_of(order, done);
      for (size_t i = 0; i < bounds.size(); ++i) {
        const int64_t row = order[done + i];
        const Finding found = examine(row, bounds[i].out.data(), bounds[i].lse);
        worst.add(found);
        shares[row] = found.share;
        if (!excused && cheap[row] > 1 && !is_zero(row) && share_of_zeros(row, bounds[i].out.data()) <= 1)
          excused = row;
      }
    }
    const double unexamined = done < e_.rows ? cheap[order[done]] : 0;
    Verdict verdict = worst.wrong > 0 ? failure(worst, unexamined > 1) : Verdict{};
    verdict.share = worst.wrong > 0 ? worst.share : std::max(worst.share, unexamined);
    verdict.rms_error = root_mean(std::accumulate(squared_errors.begin(), squared_errors.end(), 0.0));
    if (!verdict.failed()) measure_power(verdict, excused);
    if (verdict.failed()) verdict.map = ErrorMap::of("out", {e_.rows / heads_, heads_, 1}, shares);
    return verdict;
  }

 private:
  void for_rows(const std::function<void(int64_t)>& visit) const {
    constexpr int64_t kRows = 1024;
    parallel_for(ceil_div(e_.rows, kRows), [&](int64_t block) {
      for (int64_t row = block * kRows; row < std::min(e_.rows, (block + 1) * kRows); ++row) visit(row);
    });
  }

  static std::vector<int64_t> descending(const std::vector<double>& keys) {
    std::vector<int64_t> order(keys.size());
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) { return keys[a] > keys[b]; });
    return order;
  }

  std::vector<RowBound> bounds_of(const std::vector<int64_t>& rows, int64_t first) const {
    std::vector<RowBound> bounds(std::min(kBatch, std::ssize(rows) - first));
    parallel_for(std::ssize(bounds), [&](int64_t i) { bounds[i] = e_.bound(rows[first + i]); });
    return bounds;
  }

  double root_mean(double squares) const {
    return std::sqrt(squares / static_cast<double>(std::max<int64_t>(e_.rows * width_, 1)));
  }

  double out_share(double actual, double expected, double bound) const {
    return share_of_bound(actual, expected, bound, rounding_, out_limit_);
  }

  double lse_unit() const { return conventions_.lse_base == LseBase::two ? std::numbers::ln2 : 1; }

  double lse_share(double actual, double expected, double bound) const {
    if (expected > -kInfinity)
      return std::isfinite(actual) ? std::abs(actual * lse_unit() - expected) / bound : kInfinity;
    const EmptyLse empty = conventions_.empty_lse;
    const bool right = (empty == EmptyLse::any && !std::isnan(actual)) ||
                       (empty == EmptyLse::minus_infinity && actual == -kInfinity) ||
                       (empty == EmptyLse::plus_infinity && actual == kInfinity) ||
                       (empty == EmptyLse::zero && actual == 0) ||
                       (empty == EmptyLse::very_negative && actual <= -1e4);
    return right ? 0 : kInfinity;
  }

  Finding examine(int64_t row, const double* out_bound, double lse_bound,
                  double* squared_error = nullptr) const {
    std::vector<double> actual(width_);
    out_.read_row(out_.at(row / heads_, row % heads_), actual.data());
    const double* expected = e_.exact.out_row(row);
    Finding found;
    for (int64_t c = 0; c < width_; ++c) {
      const double share = out_share(actual[c], expected[c], out_bound[c]);
      found.add({share, row, c, out_bound[c] + rounding_.at(expected[c]), share > 1 ? 1 : 0});
      if (squared_error != nullptr) *squared_error += (actual[c] - expected[c]) * (actual[c] - expected[c]);
    }
    if (lse_ != nullptr) {
      const double share =
          lse_share(lse_->real(row / heads_, row % heads_), e_.exact.lse_row(row), lse_bound);
      // A wrong `out` is the more telling symptom, so the LSE does not displace it.
      const double ranked = found.wrong > 0 ? 0 : share;
      found.add({ranked, row, width_, lse_bound, share > 1 ? 1 : 0});
    }
    return found;
  }

  Verdict failure(const Finding& worst, bool incomplete) const {
    const bool is_lse = worst.channel == width_;
    const Tensor& tensor = is_lse ? *lse_ : out_;
    Shape index{worst.row / heads_, worst.row % heads_};
    if (!is_lse) index.push_back(worst.channel);
    const double unit = is_lse ? lse_unit() : 1;
    const double expected =
        (is_lse ? e_.exact.lse_row(worst.row) : e_.exact.out_row(worst.row)[worst.channel]) / unit;

    const std::string wanted =
        expected == -kInfinity
            ? fmt::format("{} for an empty row (the contract's empty_lse)", name_of(conventions_.empty_lse))
            : "";
    Verdict verdict =
        wrong_element(is_lse ? "lse" : "out", tensor, index, expected, worst.allowed / unit, wanted);
    verdict.detail += fmt::format("; {}{} of {}", incomplete ? "at least " : "", worst.wrong,
                                  count_of(e_.rows * (width_ + (lse_ != nullptr ? 1 : 0)), "element"));
    return verdict;
  }

  // The largest share of `bound` that an output of zeros would take.
  double share_of_zeros(int64_t row, const double* bound) const {
    double share = 0;
    for (int64_t c = 0; c < width_; ++c)
      share = std::max(share, out_share(0, e_.exact.out_row(row)[c], bound[c]));
    return share;
  }

  // The median over a sample of rows, spread by the golden ratio so that it favours no token or head.
  double typical_allowance(const std::vector<int64_t>& rows) const {
    std::vector<int64_t> sample(std::min<size_t>(kBatch, rows.size()));
    for (size_t i = 0; i < sample.size(); ++i) {
      const double place = std::fmod(static_cast<double>(i + 1) * std::numbers::phi, 1.0);
      sample[i] =
          rows[rows.size() == sample.size() ? i
                                            : static_cast<size_t>(place * static_cast<double>(rows.size()))];
    }
    std::vector<double> allowances;
    const std::vector<RowBound> bounds = bounds_of(sample, 0);
    for (size_t i = 0; i < sample.size(); ++i) {
      for (int64_t c = 0; c < width_; ++c)
        allowances.push_back(bounds[i].out[c] + rounding_.at(e_.exact.out_row(sample[i])[c]));
    }
    const auto median = allowances.begin() + std::ssize(allowances) / 2;
    std::nth_element(allowances.begin(), median, allowances.end());
    return *median;
  }

  bool rejects_zeros(int64_t row) const { return share_of_zeros(row, e_.bound(row).out.data()) > 1; }

  bool is_zero(int64_t row) const {
    return std::all_of(e_.exact.out_row(row), e_.exact.out_row(row + 1),
                       [](double value) { return value == 0; });
  }

  void measure_power(Verdict& verdict, std::optional<int64_t> excused) const {
    const double* exact = e_.exact.out_row(0);
    verdict.magnitude = root_mean(std::inner_product(exact, exact + e_.rows * width_, exact, 0.0));
    if (verdict.magnitude == 0) return;  // zeros are the right answer

    // The rows that are not all zero, those most likely to reject zeros first.
    std::vector<double> cheap(e_.rows);
    std::vector<int64_t> rows;
    for_rows([&](int64_t row) { cheap[row] = share_of_zeros(row, e_.least.out_row(row)); });
    for (int64_t row = 0; row < e_.rows; ++row) {
      if (!is_zero(row)) rows.push_back(row);
    }
    verdict.typical_bound = typical_allowance(rows);
    std::stable_sort(rows.begin(), rows.end(), [&](int64_t a, int64_t b) { return cheap[a] > cheap[b]; });

    if (std::none_of(rows.begin(), rows.end(),
                     [&](int64_t row) { return cheap[row] > 1 && rejects_zeros(row); })) {
      verdict.outcome = Outcome::weak;
      verdict.detail = "the bound is so wide that an output of zeros would pass";
      return;
    }
    Names notes;
    if (const int64_t row = excused.value_or(rows.back()); excused || !rejects_zeros(row))
      notes.push_back(
          fmt::format("zeros would pass in some rows, such as out[{},{}]", row / heads_, row % heads_));
    if (verdict.typical_bound > verdict.magnitude)
      notes.emplace_back(
          "a typical allowance exceeds the output's RMS: if the kernel's weights are finer than its contract "
          "says, declare that");
    verdict.detail = join(notes, "; ");
  }

  const Expectation& e_;
  const Contract::Conventions& conventions_;
  reference::Rounding rounding_;
  int64_t heads_;
  int64_t width_;
  const Tensor& out_;
  const Tensor* lse_;
  double out_limit_;
};

}  // namespace

Tensors leading_tokens(const Tensors& actual, const Contract& contract, int64_t tokens) {
  Tensors leading;
  for (const auto& [name, tensor] : actual) {
    const bool heads_first = name == "lse" && contract.conventions.lse_layout == LseLayout::heads_first;
    leading[name] = (heads_first ? tensor.transposed(0, 1) : tensor).slice(0, 0, tokens);
  }
  return leading;
}

Verdict judge_state(const Expectation& expectation, const Tensors& actual, const Contract& contract,
                    const reference::Rounding& out_rounding) {
  return StateJudge(expectation, actual, contract, out_rounding).verdict();
}

}  // namespace attncheck
