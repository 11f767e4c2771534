// Every element is first held to the cheap allowance. The whole bound is computed for those that exceed it,
// and for the worst few of the others.
#include "harness/ops/attention/state_verdict.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "core/error.h"
#include "core/parallel.h"
#include "harness/judge/element_verdict.h"
#include "harness/ops/attention/state_power.h"
#include "harness/types/error_map.h"

namespace attncheck {
namespace {

using reference::Expectation;
using reference::RowBound;

constexpr int64_t kBatch = 8;  // rows whose bounds are computed together

// After a failure, the judge goes on for this many rows, or keys times channels. The count of wrong elements
// is then a lower limit.
constexpr int64_t kRowsAfterFailure = 64;
constexpr int64_t kWorkAfterFailure = int64_t{1} << 24U;

// To sharpen the reported share, one row in this many may be examined, and every row that is a close call.
constexpr double kCloseCall = 0.75;
constexpr int64_t kSharpening = 64;

// The worst element of some rows. Channel `width` is the LSE.
struct Finding {
  double share = 0;
  int64_t row = 0;
  int64_t channel = 0;
  double allowed = 0;
  int64_t wrong = 0;
  int64_t work = 0;

  void add(const Finding& other) {
    const std::pair totals{wrong + other.wrong, work + other.work};
    if (other.share > share) *this = other;
    std::tie(wrong, work) = totals;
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
        out_limit_(is_fp8(out_.dtype) ? kInfinity : largest(format_of(out_.dtype))) {}  // FP8 saturates

  Verdict verdict() const {
    if (e_.rows == 0) return {};
    std::vector<double> cheap(e_.rows);
    std::vector<double> squared_errors(e_.rows);
    for_rows([&](int64_t row) {
      const std::vector<double> actual = actual_row(row);
      for (int64_t c = 0; c < width_; ++c) {
        cheap[row] = std::max(cheap[row], cheap_share(row, c, actual[c]));
        squared_errors[row] += std::pow(actual[c] - e_.exact.out_row(row)[c], 2);
      }
      cheap[row] = std::max(cheap[row], lse_share(row, e_.least.lse_row(row)));
    });
    const std::vector<int64_t> order = descending(cheap);
    std::vector<double> shares = cheap;  // sharper for the rows that are examined
    Finding worst;
    const auto is_wanted = [&](int64_t rank) {
      const double share = cheap[order[rank]];
      if (worst.wrong > 0) return share > 1 && rank < kRowsAfterFailure && worst.work < kWorkAfterFailure;
      return share > worst.share && (share > kCloseCall || rank < e_.rows / kSharpening);
    };
    int64_t done = 0;
    while (done < e_.rows && is_wanted(done)) {
      std::vector<Finding> found(1);
      while (std::ssize(found) < std::min(kBatch, e_.rows - done) && is_wanted(done + std::ssize(found)))
        found.emplace_back();
      parallel_for(std::ssize(found), [&](int64_t i) { found[i] = examine(order[done + i]); });
      for (const Finding& finding : found) {
        worst.add(finding);
        shares[order[done++]] = finding.share;
      }
    }
    const double unexamined = done < e_.rows ? cheap[order[done]] : 0;
    Verdict verdict = worst.wrong > 0 ? failure(worst, unexamined > 1) : Verdict{};
    verdict.share = worst.wrong > 0 ? worst.share : std::max(worst.share, unexamined);
    verdict.rms_error = root_mean(std::accumulate(squared_errors.begin(), squared_errors.end(), 0.0));
    if (verdict.failed()) {
      verdict.map = map_of(shares);
      return verdict;
    }
    const double* exact = e_.exact.out_row(0);
    verdict.magnitude = root_mean(std::inner_product(exact, exact + e_.rows * width_, exact, 0.0));
    measure_power(verdict, e_, rounding_, cheap[order[0]] > 1 ? order[0] : -1);
    return verdict;
  }

 private:
  std::shared_ptr<const ErrorMap> map_of(const std::vector<double>& shares) const {
    auto map = ErrorMap::of("out", {e_.rows / heads_, heads_, 1}, shares);
    if (!e_.axes.is_dense()) return map;
    std::vector<int64_t> wrong;
    for (int64_t row = 0; row < e_.rows; ++row) {
      if (shares[row] > 1) wrong.push_back(row);
    }
    const auto dense = std::make_shared<ErrorMap>(*map);
    dense->where = "wrong within " + e_.axes.slice_name(wrong, heads_);
    return dense;
  }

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

  double root_mean(double squares) const {
    return std::sqrt(squares / static_cast<double>(std::max<int64_t>(e_.rows * width_, 1)));
  }

  std::vector<double> actual_row(int64_t row) const {
    std::vector<double> actual(width_);
    out_.read_row(out_.at(row / heads_, row % heads_), actual.data());
    return actual;
  }

  // Below a power of two the steps are half as long. In FP8 that decides between neighbouring codes.
  double out_share(double actual, double expected, double bound) const {
    if (!is_fp8(out_.dtype) || std::abs(expected) >= std::abs(actual))
      return share_of_bound(actual, expected, bound, rounding_, out_limit_);
    return share_of_bound(actual, expected, bound, {.absolute = rounding_.at(std::nextafter(actual, 0.0))},
                          out_limit_);
  }

  double cheap_share(int64_t row, int64_t c, double actual) const {
    return out_share(actual, e_.exact.out_row(row)[c], e_.least.out_row(row)[c]);
  }

  double lse_unit() const { return conventions_.lse_base == LseBase::two ? std::numbers::ln2 : 1; }

  double lse_share(int64_t row, double bound) const {
    if (lse_ == nullptr) return 0;
    const double actual = lse_->real(row / heads_, row % heads_);
    const double expected = e_.exact.lse_row(row);
    const double share = std::isfinite(actual) && expected > -kInfinity
                             ? std::abs(actual * lse_unit() - expected) / bound
                             : kInfinity;
    // Logits below this overflow fp32 when a kernel changes their base, which leaves the row empty.
    if (expected > -std::numbers::ln2 * largest(kF32)) return share;
    const EmptyLse empty = conventions_.empty_lse;
    const bool right = (empty == EmptyLse::any && !std::isnan(actual)) ||
                       (empty == EmptyLse::minus_infinity && actual == -kInfinity) ||
                       (empty == EmptyLse::plus_infinity && actual == kInfinity) ||
                       (empty == EmptyLse::zero && actual == 0) ||
                       (empty == EmptyLse::very_negative && actual <= -1e4);
    return right ? 0 : share;
  }

  // Bounds the channels that exceed the cheap allowance or come close, and the next worst few.
  Finding examine(int64_t row) const {
    const std::vector<double> actual = actual_row(row);
    std::vector<double> cheap(width_);
    for (int64_t c = 0; c < width_; ++c) cheap[c] = cheap_share(row, c, actual[c]);
    std::vector<int64_t> channels = descending(cheap);
    const int64_t beyond = std::ranges::count_if(cheap, [](double share) { return share > kCloseCall; });
    const int64_t count = std::min(width_, std::max(beyond, reference::kChannelsForFree));
    Finding found{.share = count < width_ ? cheap[channels[count]] : 0, .row = row};
    channels.resize(count);
    std::ranges::sort(channels);

    const RowBound bound = e_.bound(row, channels);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t c = channels[i];
      const double expected = e_.exact.out_row(row)[c];
      const double allowed = bound.out[i].toward(actual[c] - expected);
      const double share = out_share(actual[c], expected, allowed);
      found.add({share, row, c, allowed + rounding_.at(expected), share > 1 ? 1 : 0, bound.keys});
    }
    const double share = lse_share(row, bound.lse);
    // A wrong `out` is the more telling symptom, so the LSE does not displace it.
    found.add({found.wrong > 0 ? 0 : share, row, width_, bound.lse, share > 1 ? 1 : 0});
    return found;
  }

  Verdict failure(const Finding& worst, bool incomplete) const {
    const bool is_lse = worst.channel == width_;
    const Tensor& tensor = is_lse ? *lse_ : out_;
    Shape index{worst.row / heads_, worst.row % heads_};
    Shape shown = is_lse ? e_.axes.lse_index(index[0], index[1]) : e_.axes.out_index(index[0], index[1]);
    if (!is_lse) {
      index.push_back(worst.channel);
      shown.push_back(worst.channel);
    }
    const double unit = is_lse ? lse_unit() : 1;
    const double expected =
        (is_lse ? e_.exact.lse_row(worst.row) : e_.exact.out_row(worst.row)[worst.channel]) / unit;

    const std::string wanted =
        expected == -kInfinity
            ? fmt::format("{} for an empty row (the contract's empty_lse)", name_of(conventions_.empty_lse))
            : "";
    Verdict verdict =
        wrong_element(is_lse ? "lse" : "out", tensor, index, expected, worst.allowed / unit, wanted, shown);
    verdict.detail += fmt::format("; {}{} of {}", incomplete ? "at least " : "", worst.wrong,
                                  count_of(e_.rows * (width_ + (lse_ != nullptr ? 1 : 0)), "element"));
    return verdict;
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
