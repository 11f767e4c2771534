// docs/internals/bounds/speculative.md derives the bound.
#include "harness/ops/speculative/probs_verdict.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "core/error.h"
#include "core/parallel.h"
#include "harness/judge/element_verdict.h"
#include "harness/ops/speculative/cut_row.h"
#include "harness/ops/speculative/path_verdict.h"
#include "reference/speculative/slack.h"

namespace attncheck {
namespace {

using reference::kEps;
using Row = std::vector<double>;

constexpr double kWorthANote = 1e-4;  // a common error below this is like that of a single probability

// What one row of probabilities must be.
struct ExpectedRow {
  Row expected;
  Row least;
  Row most;
  std::string note;         // for a failure in this row
  std::string wrong_sum;    // if no kernel's row has this sum
  bool is_open = false;     // any choice would pass
  double common_error = 0;  // the share by which all its probabilities may be off together

  explicit ExpectedRow(size_t vocab) : expected(vocab), least(vocab), most(vocab) {}

  bool admits(const Row& given) const {
    for (size_t x = 0; x < given.size(); ++x) {
      if (std::isnan(given[x]) || given[x] < least[x] || given[x] > most[x]) return false;
    }
    return true;
  }
};

// The logarithm of a factor by which a probability may be off, since a weight need not be the very number
// that went into the sum: a kernel may take exp(logit - LSE), or rescale its sum as the maximum grows. `peak`
// is the largest logit, and `sum` that of the weights. A row that is off by more than a factor of 2 is no
// distribution, however large the logits.
double normalizer_error(double peak, double sum, double exp_error) {
  return std::min(4 * kEps * std::abs(peak), std::numbers::ln2) +
         8 * kEps * (std::log(std::max(sum, 1.0)) + 1) + 2 * std::log1p(exp_error);
}

// The probabilities, were the weights summed exactly. One is highest when its own weight is high and all the
// others are low. Returns the sum of the weights.
double share_out(const CutRow& cut, ExpectedRow& row) {
  constexpr double kCancelled = 0x1p-40;  // of a float64 sum, when one term is taken out of it again
  Tie all;
  for (const Tie& tie : cut.ties) {
    all.weight += tie.staying * tie.weight;
    all.low += tie.staying * tie.low;
    all.high += tie.staying * tie.high;
  }
  for (size_t x = 0; x < cut.stays.size(); ++x) {
    if (!cut.stays[x]) continue;
    const Tie& tie = cut.ties[cut.tie_of[x]];
    const double others_low = std::max(all.low - tie.staying * tie.low, 0.0);
    const double others_high = std::max(all.high - tie.staying * tie.high, 0.0) + kCancelled * all.high;
    row.most[x] = tie.high > 0 ? tie.high / (others_low + tie.staying * tie.high) : 0;
    row.least[x] = tie.low > 0 ? tie.low / (others_high + tie.staying * tie.low) : 0;
    row.expected[x] = all.weight > 0 ? tie.weight / all.weight : 0;
  }
  return all.weight;
}

// The shares, for a kernel that multiplies them all by `centre`, and each by up to `spread` or its inverse.
ExpectedRow scaled(ExpectedRow row, const CutRow& cut, double centre, double spread) {
  const double flushed = cut.flushed();
  for (size_t x = 0; x < cut.stays.size(); ++x) {
    if (cut.stays[x]) {
      row.expected[x] *= centre;
      row.least[x] = row.least[x] * centre / spread - flushed;
      row.most[x] = row.most[x] * centre * spread + flushed;
    } else if (cut.tie_of[x] >= 0 && cut.ties[cut.tie_of[x]].low < flushed) {
      row.most[x] = 2 * flushed;  // subnormal probabilities can round to one number, and survive as a tie
    }
  }
  return row;
}

ExpectedRow expect_softmax(const Row& scores, const reference::Sampler& sampler, double exp_error,
                           const Row& given) {
  const CutRow cut(scores, sampler, exp_error, given);
  ExpectedRow shares(scores.size());
  const double weights = share_out(cut, shares);
  const double peak = scores[reference::argmax(scores)] / sampler.temperature;
  const double own = std::exp(normalizer_error(peak, weights, exp_error)) / (1 - 4 * kEps);
  const double spread = own / (1 - cut.sum_error());
  ExpectedRow row = scaled(shares, cut, 1, spread);

  const double sum = std::accumulate(given.begin(), given.end(), 0.0);
  if (!row.admits(given)) {
    for (int64_t x = 0; x < std::ssize(given) && row.note.empty(); ++x) {
      if (cut.stays[x] ? given[x] != 0 || row.least[x] <= 0 : !(given[x] > row.most[x])) continue;
      std::string cuts = fmt::format("top_k {} and top_p {:.9g}", sampler.top_k, sampler.top_p);
      if (sampler.min_p > 0) {
        const bool is_only_cut = sampler.top_k >= std::ssize(given) && sampler.top_p >= 1;
        cuts = is_only_cut ? fmt::format("min_p {:.9g}", sampler.min_p)
                           : fmt::format("{}, then min_p {:.9g}", cuts, sampler.min_p);
      }
      row.note = fmt::format("with {}, {}", cuts, cut.mistake_at(x));
    }
  } else if (sum > spread || sum < 1 / spread) {
    row.wrong_sum = fmt::format("sums to {:.9g}, expected 1 ± {:.2g}", sum, spread - 1);
  } else if (own * own < spread) {
    // The error of the kernel's sum is the same for all tokens, and the sum of the row reveals it.
    row = scaled(std::move(shares), cut, sum, own * own);
    if (!row.admits(given)) row.note = fmt::format("that allows for the row's own sum, which is {:.9g}", sum);
  }
  row.common_error = spread - 1;
  const Tie& lowest = cut.ties.back();
  row.is_open = cut.is_open || (cut.ties.size() > 1 && lowest.most - cut.ties[0].least > 1);
  return row;
}

ExpectedRow expect_greedy(const Row& scores, bool biased, const Row& given) {
  const int64_t chosen = reference::argmax(given);
  const int64_t best = may_be_argmax(scores, chosen, biased) ? chosen : reference::argmax(scores);
  ExpectedRow row(scores.size());
  row.expected[best] = 1;
  row.least[best] = 1 - 4 * kEps;  // it may pass through a normalization
  row.most[best] = 1 + 4 * kEps;
  row.is_open = any_may_be_argmax(scores, biased);
  return row;
}

}  // namespace

Verdict judge_probs(const TargetProbsArgs& args, const Tensor& actual, double exp_error) {
  const Tensor expected = Tensor::zeros(DType::f64, actual.shape);
  const Tensor bounds = Tensor::zeros(DType::f64, actual.shape);
  const int64_t rows = args.batch() * args.nodes();
  if (rows == 0) return {};
  Names notes(rows);
  std::vector<Verdict> of_rows(rows);
  std::vector<double> common_errors(rows);
  parallel_for(rows, [&](int64_t index) {
    const int64_t b = index / args.nodes();
    const int64_t node = index % args.nodes();
    const reference::Sampler sampler = reference::Sampler::of(args, b);
    const Row scores = args.scores(b, node);
    const Row given = reference::row_of(actual, b, node);
    const ExpectedRow row = sampler.temperature == 0 ? expect_greedy(scores, args.bias.has_value(), given)
                                                     : expect_softmax(scores, sampler, exp_error, given);
    Row bound(given.size());  // on the side where the kernel's number lies
    for (size_t x = 0; x < given.size(); ++x) {
      const double below = row.expected[x] - row.least[x];
      bound[x] = std::max(given[x] < row.expected[x] ? below : row.most[x] - row.expected[x], 0.0);
    }
    expected.write_row(expected.at(b, node), row.expected.data());
    bounds.write_row(bounds.at(b, node), bound.data());
    common_errors[index] = row.common_error;
    if (!row.note.empty()) notes[index] = fmt::format("; in row [{},{}], {}", b, node, row.note);
    if (!row.wrong_sum.empty()) {
      of_rows[index] =
          Verdict::failure(FailureKind::wrong, fmt::format("probs[{},{}] {}", b, node, row.wrong_sum));
    } else if (row.is_open) {
      of_rows[index] = {Outcome::weak, FailureKind::none,
                        fmt::format("request {}, node {}: {}", b, node, kScoresTooClose)};
    }
  });
  Verdict verdict = judge_within("probs", actual, expected, bounds, {});
  if (verdict.failed()) {
    const auto note = std::ranges::find_if(notes, [](const std::string& text) { return !text.empty(); });
    if (note != notes.end()) verdict.detail += *note;
    return verdict;
  }
  // Zeros fail by their sum, whatever the bounds on single tokens.
  verdict.outcome = Outcome::pass;
  const double common = std::ranges::max(common_errors);
  verdict.detail = common < kWorthANote
                       ? ""
                       : fmt::format("a row's sum could also be off by {:.2g}%{}", 100 * common,
                                     args.top_p ? ", and the mass at which top-p cuts by twice that" : "");
  for (const Verdict& row : of_rows) verdict = both(verdict, row);
  return verdict;
}

bool keeps_too_few(const TargetProbsArgs& args, const Tensor& actual, double exp_error) {
  double surplus = 0;
  for (int64_t b = 0; b < args.batch(); ++b) {
    const reference::Sampler sampler = reference::Sampler::of(args, b);
    for (int64_t node = 0; sampler.temperature > 0 && node < args.nodes(); ++node)
      surplus +=
          CutRow(args.scores(b, node), sampler, exp_error, reference::row_of(actual, b, node)).surplus();
  }
  return surplus < 0;
}

}  // namespace attncheck
