// docs/internals/bounds/speculative.md derives the bound.
#include "harness/ops/speculative/probs_verdict.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "core/parallel.h"
#include "harness/judge/element_verdict.h"
#include "harness/ops/speculative/path_verdict.h"
#include "reference/speculative/slack.h"
#include "reference/speculative/target_probs.h"

namespace attncheck {
namespace {

using reference::kEps;
using reference::kTiniest;
using Row = std::vector<double>;

constexpr double kHuge = 300;  // keeps powers of e finite; a bound this wide admits anything already

// The tokens of one score. Every kernel gives them equal weights, so they share their fate at both cuts.
struct Tie {
  double count = 0;
  double least = 0;  // logit, less the row's largest, as a kernel may compute it
  double most = 0;
  double weight = 0;
  double low = 0;  // e^least
  double high = 0;
  bool must_stay = true;
  bool may_stay = true;
  bool stays = false;
};
using Ties = std::vector<Tie>;  // in descending order

// Sums of `amount` over the ties that outrank one: in every kernel, or in some.
class Outranking {
 public:
  template <class Amount>
  Outranking(const Ties& ties, Amount amount) : ties_(ties), sums_(ties.size() + 1) {
    for (size_t i = 0; i < ties.size(); ++i) sums_[i + 1] = sums_[i] + amount(ties[i]);
  }

  double total() const { return sums_.back(); }
  double surely(size_t i) const {
    return sums_[leading([&](const Tie& other) { return other.least > ties_[i].most; })];
  }
  double possibly(size_t i) const {
    const size_t end = leading([&](const Tie& other) { return other.most >= ties_[i].least; });
    return sums_[i] + (sums_[end] - sums_[i + 1]);
  }

 private:
  template <class Test>
  size_t leading(Test test) const {
    return std::partition_point(ties_.begin(), ties_.end(), test) - ties_.begin();
  }

  const Ties& ties_;
  Row sums_;
};

// `tie_of` gets each token's tie, or -1 if its score is -inf.
Ties ties_of(const Row& scores, double temperature, double exp_error, std::vector<int64_t>& tie_of) {
  std::vector<std::pair<double, int64_t>> order;
  for (int64_t x = 0; x < std::ssize(scores); ++x) {
    if (scores[x] > -kInfinity) order.emplace_back(scores[x], x);
  }
  std::sort(order.begin(), order.end(), [](const auto& a, const auto& b) { return a.first > b.first; });
  const double top = order[0].first;
  Ties ties;
  for (size_t i = 0; i < order.size(); ++i) {
    const auto [score, token] = order[i];
    if (i == 0 || score != order[i - 1].first) {
      const double logit = (score - top) / temperature;
      // Eight roundings: the bias, a reciprocal and its product, a change of base, subtracting the maximum,
      // and a division at each of three normalizations.
      const double error = (8 * kEps * (std::abs(score) + std::abs(top)) + 2 * kTiniest) / temperature +
                           std::log1p(exp_error) + 8 * kEps;
      ties.push_back({0, logit - error, logit + error, std::exp(logit), std::exp(logit - error),
                      std::exp(std::min(logit + error, kHuge))});
    }
    ++ties.back().count;
    tie_of[token] = std::ssize(ties) - 1;
  }
  return ties;
}

// The relative error of an fp32 sum of the weights of these ties.
double sum_error(const Ties& ties, bool Tie::* which) {
  Row weights;
  for (const Tie& tie : ties)
    weights.insert(weights.end(), tie.*which ? static_cast<size_t>(tie.count) : 0, tie.high);
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  return total > 0 ? reference::summation_error(weights) / total : 0;
}

// A token stays if fewer than k outrank it.
void cut_by_count(Ties& ties, double top_k) {
  const Outranking tokens(ties, [](const Tie& tie) { return tie.count; });
  for (size_t i = 0; i < ties.size(); ++i) {
    ties[i].must_stay = tokens.possibly(i) < top_k;
    ties[i].may_stay = tokens.surely(i) < top_k;
  }
}

// A token stays if those that outrank it hold less than top_p of the mass.
void cut_by_mass(Ties& ties, double top_p) {
  const Outranking least(ties, [](const Tie& tie) { return tie.must_stay ? tie.count * tie.low : 0; });
  const Outranking most(ties, [](const Tie& tie) { return tie.may_stay ? tie.count * tie.high : 0; });
  const double slack = (2 * sum_error(ties, &Tie::may_stay) + 8 * kEps) * most.total();
  for (size_t i = 0; i < ties.size(); ++i) {
    const double above = most.possibly(i);
    ties[i].must_stay &= above == 0 || above + slack < top_p * least.total();
    ties[i].may_stay &= least.surely(i) - slack < top_p * most.total();
  }
}

// Where a cut is in doubt the kernel is followed, but what surely outranks a token that it kept must stay
// too.
void follow_kernel(Ties& ties, const std::vector<int64_t>& tie_of, const Row& given) {
  for (size_t x = 0; x < given.size(); ++x) {
    if (tie_of[x] >= 0 && given[x] > 0) ties[tie_of[x]].stays = ties[tie_of[x]].may_stay;
  }
  double lowest_kept = kInfinity;
  for (auto tie = ties.rbegin(); tie != ties.rend(); ++tie) {
    tie->stays |= tie->must_stay || tie->least > lowest_kept;
    if (tie->stays) lowest_kept = std::min(lowest_kept, tie->most);
  }
  if (lowest_kept == kInfinity) ties[0].stays = true;
}

// The logarithm of a factor by which a whole row may be off, since a weight need not be the very number that
// went into the sum: a kernel may take exp(logit - LSE), or rescale its sum as the maximum grows. `peak` is
// the largest logit, and `sum` that of the weights.
double normalizer_error(double peak, double sum, double exp_error) {
  return 4 * kEps * std::abs(peak) + 8 * kEps * (std::log(std::max(sum, 1.0)) + 1) +
         2 * std::log1p(exp_error);
}

// A probability is highest when its own weight is high and all the others are low.
void expect_kept(const Ties& ties, const std::vector<int64_t>& tie_of, double peak, double exp_error,
                 Row& expected, Row& bound) {
  Tie all;
  for (const Tie& tie : ties) {
    if (!tie.stays) continue;
    all.weight += tie.count * tie.weight;
    all.low += tie.count * tie.low;
    all.high += tie.count * tie.high;
  }
  const double relative = sum_error(ties, &Tie::stays) + 4 * kEps;
  const double common = std::exp(std::min(normalizer_error(peak, all.weight, exp_error), kHuge));
  // A weight may be flushed after a first normalization, and later ones can multiply it by V at most.
  const double flushed = kTiniest * static_cast<double>(expected.size());
  constexpr double kCancelled = 0x1p-40;  // of a float64 sum, when one term is taken out of it again
  for (size_t x = 0; x < expected.size(); ++x) {
    if (tie_of[x] < 0) continue;
    const Tie& tie = ties[tie_of[x]];
    if (!tie.stays) {
      // Subnormal probabilities can round to one number, and then survive a cut as a tie.
      if (tie.low < flushed) bound[x] = 2 * flushed;
      continue;
    }
    const double gain = tie.count * (tie.high - tie.low);
    const double most = tie.high / (all.low + gain) / (1 - relative) * common;
    const double least = tie.low / (all.high - gain + kCancelled * all.high) * (1 - relative) / common;
    expected[x] = all.weight > 0 ? tie.weight / all.weight : 0;
    bound[x] = std::max(most - expected[x], expected[x] - least) + flushed;
    if (std::isnan(bound[x])) bound[x] = 1;
  }
}

void expect_greedy(const Row& scores, const Row& given, bool biased, Row& expected, Row& bound) {
  const int64_t chosen = reference::argmax(given);
  const int64_t best = may_be_argmax(scores, chosen, biased) ? chosen : reference::argmax(scores);
  expected[best] = 1;
  bound[best] = 4 * kEps;  // it may pass through a normalization
}

// Why the first token that is wrongly in or out of a row is so, if there is one.
std::string wrong_cut(const Ties& ties, const std::vector<int64_t>& tie_of, const Row& given,
                      const Row& expected, const Row& bound) {
  for (size_t x = 0; x < given.size(); ++x) {
    if (given[x] > 0 && tie_of[x] < 0) return fmt::format("it keeps token {}, which is masked or banned", x);
    const bool kept = given[x] > bound[x] && !ties[tie_of[x]].stays;
    if (!kept && (given[x] != 0 || expected[x] <= bound[x])) continue;
    double above = 0;
    for (int64_t i = 0; i < tie_of[x]; ++i) above += ties[i].count;
    return fmt::format("it {} token {}, which {:.0f} outscore and {:.0f} tie with", kept ? "keeps" : "drops",
                       x, above, ties[tie_of[x]].count - 1);
  }
  return "";
}

}  // namespace

Verdict judge_probs(const TargetProbsArgs& args, const Tensor& actual, double exp_error) {
  const Tensor expected = Tensor::zeros(DType::f64, actual.shape);
  const Tensor bounds = Tensor::zeros(DType::f64, actual.shape);
  Names cuts(args.batch() * args.nodes());
  parallel_for(std::ssize(cuts), [&](int64_t index) {
    const int64_t b = index / args.nodes();
    const int64_t node = index % args.nodes();
    const reference::Sampler sampler = reference::Sampler::of(args, b);
    const Row scores = args.scores(b, node);
    const Row given = reference::row_of(actual, b, node);
    Row row(scores.size());
    Row bound(scores.size());
    if (sampler.temperature == 0) {
      expect_greedy(scores, given, args.bias.has_value(), row, bound);
    } else {
      std::vector<int64_t> tie_of(scores.size(), -1);
      Ties ties = ties_of(scores, sampler.temperature, exp_error, tie_of);
      if (sampler.top_k < args.vocab()) cut_by_count(ties, static_cast<double>(sampler.top_k));
      if (sampler.top_p < 1) cut_by_mass(ties, sampler.top_p);
      follow_kernel(ties, tie_of, given);
      expect_kept(ties, tie_of, scores[reference::argmax(scores)] / sampler.temperature, exp_error, row,
                  bound);
      if (const std::string cut = wrong_cut(ties, tie_of, given, row, bound); !cut.empty()) {
        cuts[index] = fmt::format("; in row [{},{}], with top_k {} and top_p {:.9g}, {}", b, node,
                                  sampler.top_k, sampler.top_p, cut);
      }
    }
    expected.write_row(expected.at(b, node), row.data());
    bounds.write_row(bounds.at(b, node), bound.data());
  });
  Verdict verdict = judge_within("probs", actual, expected, bounds, {});
  const auto cut =
      std::find_if(cuts.begin(), cuts.end(), [](const std::string& text) { return !text.empty(); });
  if (verdict.failed() && cut != cuts.end()) verdict.detail += *cut;
  return verdict;
}

}  // namespace attncheck
