#include "harness/ops/speculative/cut_row.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "reference/speculative/slack.h"

namespace attncheck {
namespace {

using reference::kEps;
using reference::kTiniest;
using Ties = std::vector<Tie>;

constexpr double kLargestPower = 300;  // of e, to keep it finite; a bound this wide admits anything already
constexpr double kLargestTopError = 30;

// Where a cut falls inside a tie, a sampler that compares with a threshold keeps the whole tie, and one that
// sorts keeps just as many as it needs.
enum class AtTie : uint8_t { keeps_whole, splits };

// How many tokens of a tie may stay.
struct Quota {
  double fewest = 0;
  double most = 0;
  bool may_be_none = false;  // as well as from `fewest` to `most`

  double sure() const { return may_be_none ? 0 : fewest; }
  double nearest(double kept) const { return kept == 0 && may_be_none ? 0 : std::clamp(kept, fewest, most); }
};
using Quotas = std::vector<Quota>;

// Sums of `amount` over the ties that outrank one: in every kernel, or in some.
class Outranking {
 public:
  template <class Amount>
  Outranking(const Ties& ties, Amount amount) : ties_(ties), sums_(ties.size() + 1) {
    for (size_t i = 0; i < ties.size(); ++i) sums_[i + 1] = sums_[i] + amount(i);
  }

  double total() const { return sums_.back(); }
  double own(size_t i) const { return sums_[i + 1] - sums_[i]; }
  double surely(size_t i) const {
    if (i == 0 || ties_[i - 1].least > ties_[i].most) return sums_[i];
    return sums_[leading([&](const Tie& other) { return other.least > ties_[i].most; })];
  }
  double possibly(size_t i) const {
    if (i + 1 == ties_.size() || ties_[i + 1].most < ties_[i].least) return sums_[i];
    const size_t end = leading([&](const Tie& other) { return other.most >= ties_[i].least; });
    return sums_[i] + (sums_[end] - sums_[i + 1]);
  }

 private:
  template <class Test>
  size_t leading(Test test) const {
    return std::partition_point(ties_.begin(), ties_.end(), test) - ties_.begin();
  }

  const Ties& ties_;
  std::vector<double> sums_;
};

// `tie_of` gets the tie of each token whose score is finite.
Ties ties_of(const std::vector<double>& scores, double temperature, double exp_error,
             std::vector<int64_t>& tie_of) {
  std::vector<std::pair<double, int64_t>> order;
  for (int64_t x = 0; x < std::ssize(scores); ++x) {
    if (scores[x] > -kInfinity) order.emplace_back(scores[x], x);
  }
  std::sort(order.begin(), order.end(), [](const auto& a, const auto& b) { return a.first > b.first; });
  const double top = order[0].first;
  // Eight roundings: the bias, a reciprocal and its product, a change of base, subtracting the maximum, and a
  // division at each of three normalizations.
  const auto error_of = [&](double score) {
    return (8 * kEps * (std::abs(score) + std::abs(top)) + 2 * kTiniest) / temperature +
           std::log1p(exp_error) + 8 * kEps;
  };
  // Only differences of logits matter. So the others can take over most of a huge error in the top one, whose
  // weight then stays in range.
  const double taken_over = std::max(error_of(top) - kLargestTopError, 0.0);
  Ties ties;
  for (size_t i = 0; i < order.size(); ++i) {
    const auto [score, token] = order[i];
    if (i == 0 || score != order[i - 1].first) {
      const double logit = (score - top) / temperature;
      const double error = i == 0 ? std::min(error_of(top), kLargestTopError) : error_of(score) + taken_over;
      ties.push_back({0, logit - error, logit + error, std::exp(logit), std::exp(logit - error),
                      std::exp(std::min(logit + error, kLargestPower))});
    }
    ++ties.back().count;
    tie_of[token] = std::ssize(ties) - 1;
  }
  return ties;
}

// A token stays if fewer than k outrank it.
Quotas cut_by_count(const Ties& ties, double top_k, AtTie rule) {
  const Outranking tokens(ties, [&](size_t i) { return ties[i].count; });
  Quotas quotas(ties.size());
  for (size_t i = 0; i < ties.size(); ++i) {
    const double count = ties[i].count;
    const double least_room = std::clamp(top_k - tokens.possibly(i), 0.0, count);
    const double most_room = std::clamp(top_k - tokens.surely(i), 0.0, count);
    if (rule == AtTie::splits) {
      quotas[i] = {least_room, most_room};
    } else if (most_room > 0) {
      quotas[i] = {count, count, least_room == 0};
    }
  }
  return quotas;
}

// A token stays if those that outrank it hold less than top_p of the mass.
void cut_by_mass(const Ties& ties, double top_p, AtTie rule, Quotas& quotas) {
  const Outranking least(ties, [&](size_t i) { return quotas[i].sure() * ties[i].low; });
  const Outranking most(ties, [&](size_t i) { return quotas[i].most * ties[i].high; });
  const Outranking tokens(ties, [&](size_t i) { return quotas[i].most; });
  const Outranking errors(ties, [&](size_t i) {
    return quotas[i].most * reference::error_of_adding(ties[i].high, most.total());
  });
  const double growth = reference::growth_of_errors(tokens.total());
  for (size_t i = 0; i < ties.size(); ++i) {
    // Besides the total, a kernel sums either the tokens down to this tie, or those up to it.
    const double in_head = errors.possibly(i) + errors.own(i);
    const double in_tail =
        std::min(errors.total() - errors.surely(i),
                 (tokens.total() - tokens.surely(i)) * (kEps * (most.total() - most.surely(i)) + kTiniest));
    const double slack = growth * (errors.total() + std::max(in_head, in_tail)) + 8 * kEps * most.total();
    const auto fitting = [](double room, double weight) { return room > 0 ? std::ceil(room / weight) : 0; };
    const double above = most.possibly(i);
    const double fewest =
        std::max(fitting(top_p * least.total() - slack - above, ties[i].high), above == 0 ? 1.0 : 0.0);
    const double at_most = fitting(top_p * most.total() + slack - least.surely(i), ties[i].low);
    Quota& quota = quotas[i];
    if (rule == AtTie::splits) {
      quota = {std::min(quota.fewest, fewest), std::min(quota.most, at_most), quota.may_be_none};
    } else {
      quota = at_most == 0 ? Quota{} : Quota{quota.fewest, quota.most, quota.may_be_none || fewest == 0};
    }
  }
}

// A token stays if its logit is no more than -ln(min_p) below that of any other. Eight roundings cover the
// logarithm and a product, or the two probabilities and a product.
void cut_by_share(const Ties& ties, double min_p, Quotas& quotas) {
  const double edge = std::log(min_p);
  const double slack = 8 * kEps * (1 - edge);
  for (size_t i = 0; ties.size() > 1 && i < ties.size(); ++i) {
    const Tie& rival = ties[i == 0 ? 1 : 0];
    if (ties[i].most - rival.least < edge - slack) {
      quotas[i] = {};
    } else if (ties[i].least - rival.most < edge + slack) {
      quotas[i].may_be_none = true;
    }
  }
}

// Where a cut is in doubt the kernel is followed, but what surely outranks a token that stays must stay too.
void follow_kernel(Ties& ties, const Quotas& quotas) {
  double lowest_kept = kInfinity;
  for (size_t i = ties.size(); i-- > 0;) {
    Tie& tie = ties[i];
    tie.staying = tie.least > lowest_kept ? tie.count : quotas[i].nearest(tie.kept);
    if (tie.staying > 0) lowest_kept = std::min(lowest_kept, tie.most);
  }
  if (lowest_kept == kInfinity) ties[0].staying = std::max(quotas[0].fewest, 1.0);
}

// Of the tokens on which the kernel differs. A split tie counts in full against a rule that never splits it.
double misfit(const Ties& ties, double flushed) {
  double tokens = 0;
  for (const Tie& tie : ties) {
    if (tie.kept == tie.staying || tie.low < flushed) continue;
    const bool should_not_split = tie.kept > 0 && tie.kept < tie.count && tie.staying == tie.count;
    tokens += should_not_split ? tie.count : std::abs(tie.kept - tie.staying);
  }
  return tokens;
}

}  // namespace

CutRow::CutRow(const std::vector<double>& scores, const reference::Sampler& sampler, double exp_error,
               const std::vector<double>& given)
    : tie_of(scores.size(), -1), stays(scores.size()) {
  ties = ties_of(scores, sampler.temperature, exp_error, tie_of);
  for (size_t x = 0; x < given.size(); ++x) {
    if (tie_of[x] >= 0 && given[x] > 0) ++ties[tie_of[x]].kept;
  }

  const auto rules = [](bool is_on) {
    return is_on ? std::vector{AtTie::keeps_whole, AtTie::splits} : std::vector{AtTie::keeps_whole};
  };
  Quotas best;
  double least_misfit = kInfinity;
  for (const AtTie by_count : rules(sampler.top_k < std::ssize(scores))) {
    for (const AtTie by_mass : rules(sampler.top_p < 1)) {
      if (least_misfit == 0) break;
      Quotas quotas = cut_by_count(ties, static_cast<double>(sampler.top_k), by_count);
      if (sampler.top_p < 1) cut_by_mass(ties, sampler.top_p, by_mass, quotas);
      if (sampler.min_p > 0) cut_by_share(ties, sampler.min_p, quotas);
      follow_kernel(ties, quotas);
      if (const double tokens = misfit(ties, flushed()); tokens < least_misfit) {
        least_misfit = tokens;
        best = std::move(quotas);
      }
    }
  }
  if (least_misfit > 0) follow_kernel(ties, best);
  is_open = ties.size() > 1 && ties.back().most >= ties[0].least && best[0].sure() == 0;

  // Within a tie, the kernel's own tokens stay first.
  std::vector<double> room(ties.size());
  std::ranges::transform(ties, room.begin(), &Tie::staying);
  for (const bool kept : {true, false}) {
    for (size_t x = 0; x < given.size(); ++x) {
      if (tie_of[x] >= 0 && (given[x] > 0) == kept) stays[x] = room[tie_of[x]]-- > 0;
    }
  }
}

double CutRow::flushed() const { return kTiniest * static_cast<double>(tie_of.size()); }

double CutRow::sum_error() const {
  std::vector<double> weights;
  for (const Tie& tie : ties) weights.insert(weights.end(), static_cast<size_t>(tie.staying), tie.high);
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  return total > 0 ? reference::summation_error(weights) / total : 0;
}

double CutRow::surplus() const {
  double tokens = 0;
  for (const Tie& tie : ties) tokens += tie.low < flushed() ? 0 : tie.kept - tie.staying;
  return tokens;
}

std::string CutRow::mistake_at(int64_t token) const {
  if (tie_of[token] < 0) return fmt::format("it keeps token {}, which is masked or banned", token);
  const Tie& tie = ties[tie_of[token]];
  double above = 0;
  for (int64_t i = 0; i < tie_of[token]; ++i) above += ties[i].count;
  std::string text = fmt::format("it {} token {}, which {:.0f} outscore and {:.0f} tie with",
                                 stays[token] ? "drops" : "keeps", token, above, tie.count - 1);
  if (tie.count == 1) return text;
  return fmt::format("{}; it keeps {:.0f} of that tie, where {:.0f} would be right", text, tie.kept,
                     tie.staying);
}

}  // namespace attncheck
