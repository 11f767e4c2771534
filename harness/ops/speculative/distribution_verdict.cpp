// Given how many trials reach a node, the count of any outcome there is binomial. Each count is held to
// Chernoff's bound, which needs no large sample, and the false-alarm rate is split among all the counts.
#include "harness/ops/speculative/distribution_verdict.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "core/error.h"

namespace attncheck {
namespace {

using reference::Step;
using reference::StepLaw;

constexpr double kMisses = 0.01;      // the smallest bias seen is missed this often at most
constexpr double kBluntest = 0.2;     // a case that cannot see this is weak
constexpr size_t kFewestVisits = 64;  // after one prefix, for it to be tested by itself

// The steps of the trials that reach a node: all of them, or those that emitted one prefix on the way.
struct Group {
  int64_t depth = 0;
  int64_t parent = -1;  // the prefix's group, without its last token
  int64_t last_token = -1;
  std::vector<Step> steps;
};

// The Kullback-Leibler divergence of one coin from another.
double divergence(double seen, double p) {
  const auto term = [](double a, double b) { return a <= 0 ? 0 : a * std::log(a / b); };
  return term(seen, p) + term(1 - seen, 1 - p);
}

// The nearest value to `from`, toward `to`, at which `reached` holds; `to` if there is none.
template <class Test>
double nearest_where(double from, double to, Test reached) {
  for (int i = 0; i < 50; ++i) (reached((from + to) / 2) ? to : from) = (from + to) / 2;
  return to;
}

class GroupTest {
 public:
  // `level` is this group's part of the false-alarm rate.
  GroupTest(const std::vector<Step>& steps, const StepLaw& law, double level)
      : steps_(steps), law_(law), emitted_(law.emitted()), visits_(static_cast<double>(steps.size())) {
    // Three counts for each token that is possible or not, and one for each acceptance; two tails of each.
    const auto counts = static_cast<double>(3 * emitted_.size() + law.accepted.size() + 1);
    limit_ = std::log(2 * counts / level);
  }

  // The count that is furthest out, as a share of the limit, and its description.
  std::pair<double, std::string> worst() {
    std::vector<double> emitted(emitted_.size());
    std::vector<double> drawn(emitted_.size());
    std::map<std::pair<int64_t, int64_t>, double> accepted;
    for (const Step& step : steps_) {
      ++emitted[step.token];
      ++(step.next < 0 ? drawn[step.token] : accepted[{step.token, step.next}]);
    }
    for (size_t x = 0; x < emitted.size(); ++x) test(emitted[x], emitted_[x], "token {} is emitted", x);
    if (share_ > 1) return {share_, what_};  // the plainest account, where it applies
    double seen = 0;
    double mass = 0;
    for (size_t x = 0; x < emitted.size(); ++x) {
      if (emitted[x] == 0 && emitted_[x] == 0) continue;
      test(seen += emitted[x], mass += emitted_[x], "a token up to {} is emitted", x);
      test(drawn[x], law_.drawn[x], "token {} is the final one", x);
    }
    seen = mass = 0;
    for (const auto& entry : accepted) seen += entry.second;
    for (const StepLaw::Acceptance& one : law_.accepted) {
      test(accepted[{one.token, one.next}], one.probability, "a draft of token {} is accepted", one.token);
      mass += one.probability;
    }
    test(seen, mass, "some draft is accepted", 0);
    return {share_, what_};
  }

  // The least change that would be seen in any probability. The hardest lies next to a half.
  double smallest_bias() const {
    double smallest = 0;
    for (const double p : {0.3, 0.35, 0.4, 0.45, 0.47, 0.49, 0.5}) {
      const double alarm = nearest_where(p, 1, [&](double seen) { return evidence(seen, p) > limit_; });
      const double biased = nearest_where(
          alarm, 1, [&](double real) { return visits_ * divergence(alarm, real) > -std::log(kMisses); });
      smallest = std::max(smallest, biased < 1 ? biased - p : 1);
    }
    return smallest;
  }

 private:
  // Minus the logarithm of Chernoff's bound, for the probability within rounding that fits best.
  double evidence(double seen, double p) const {
    return visits_ * divergence(seen, std::clamp(seen, p - law_.rounding, p + law_.rounding));
  }

  void test(double count, double p, const char* event, size_t token) {
    if (count == 0 && p == 0) return;
    const double share = std::sqrt(std::max(evidence(count / visits_, p), 0.0) / limit_);
    if (!(share > share_)) return;
    share_ = share;
    what_ = fmt::format("{} in {:.0f} of {:.0f} trials, or {:.4f}; expected {:.4f}",
                        fmt::format(fmt::runtime(event), token), count, visits_, count / visits_, p);
  }

  const std::vector<Step>& steps_;
  const StepLaw& law_;
  std::vector<double> emitted_;
  double visits_;
  double limit_ = 0;
  double share_ = 0;
  std::string what_;
};

class Tally {
 public:
  void add(int64_t depth, const Step& step) {
    if (depth == 0) prefix_ = -1;
    const auto [found, added] =
        ids_.try_emplace({prefix_, depth == 0 ? -1 : last_token_, step.node}, std::ssize(prefixes));
    if (added) prefixes.push_back({depth, prefix_, last_token_});
    prefix_ = found->second;
    last_token_ = step.token;
    prefixes[prefix_].steps.push_back(step);
    Node& node = nodes[step.node];
    node.all.depth = depth;
    node.all.steps.push_back(step);
    if (added) node.prefixes.push_back(prefix_);
  }

  std::string describe(const Group& group) const {
    Names tokens;
    for (const Group* at = &group; at->parent >= 0; at = &prefixes[at->parent])
      tokens.insert(tokens.begin(), std::to_string(at->last_token));
    return tokens.empty() ? "" : fmt::format(" after [{}]", join(tokens, ","));
  }

  struct Node {
    Group all;
    std::vector<int64_t> prefixes;
  };
  std::map<int64_t, Node> nodes;
  std::vector<Group> prefixes;

 private:
  std::map<std::array<int64_t, 3>, int64_t> ids_;
  int64_t prefix_ = -1;
  int64_t last_token_ = -1;
};

}  // namespace

Verdict judge_distribution(int64_t trials, int64_t steps, const PathReader& read, const reference::Law& law,
                           const char* place, bool accepts_anything) {
  Tally tally;
  Verdict verdict = judge_steps(trials, read, [&](int64_t /*trial*/, int64_t depth, const Step& step) {
    tally.add(depth, step);
    return Verdict{};
  });
  if (verdict.outcome != Outcome::pass) return verdict;

  // A trial is in two groups at each depth at most, so these parts add up to half the rate. The other half is
  // for drafts that were drawn but all came out alike, and so are taken as fixed.
  const double level = kDistributionFalseAlarms / static_cast<double>(4 * trials * (steps + 1));
  for (const auto& [index, node] : tally.nodes) {
    const StepLaw here = law(index, node.all.depth);
    for (const Step& step : node.all.steps) {
      if (here.target[step.token] > 0 || (accepts_anything && step.next >= 0)) continue;
      return Verdict::failure(
          FailureKind::wrong,
          fmt::format("{} {}: it emits token {}, whose probability is 0", place, index, step.token));
    }
    std::vector<const Group*> groups{&node.all};
    for (const int64_t prefix : node.prefixes) {
      if (node.prefixes.size() > 1 && tally.prefixes[prefix].steps.size() >= kFewestVisits)
        groups.push_back(&tally.prefixes[prefix]);
    }
    for (const Group* group : groups) {
      GroupTest test(group->steps, here, level * static_cast<double>(group->steps.size()));
      const auto [share, what] = test.worst();
      verdict.share = std::max(verdict.share, share);
      if (share > 1) {
        return {Outcome::fail, FailureKind::wrong,
                fmt::format("{} {}{}: {}. A right kernel fails with a chance of {:g}", place, index,
                            tally.describe(*group), what, kDistributionFalseAlarms),
                share};
      }
      if (index == 0) verdict.typical_bound = test.smallest_bias();
    }
  }
  verdict.method = Method::by_distribution;
  verdict.outcome = verdict.typical_bound < kBluntest ? Outcome::pass : Outcome::weak;
  verdict.detail = fmt::format(
      "by distribution: {} see a bias of {:.2g} in a first token's probability, {:g} times in 100; false "
      "alarms {:g} a call",
      count_of(trials, "trial"), verdict.typical_bound, 100 * (1 - kMisses), kDistributionFalseAlarms);
  return verdict;
}

}  // namespace attncheck
