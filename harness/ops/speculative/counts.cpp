#include "harness/ops/speculative/counts.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "core/error.h"

namespace attncheck {
namespace {

using reference::Step;
using reference::StepLaw;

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
  GroupTest(const std::vector<Step>& steps, const StepLaw& law, double level)
      : steps_(steps), law_(law), emitted_(law.emitted()), visits_(static_cast<double>(steps.size())) {
    // Three counts for each token that is possible or not, one for each acceptance, and two more; two tails
    // of each.
    const auto counts = static_cast<double>(3 * emitted_.size() + law.accepted.size() + 2);
    limit_ = std::log(2 * counts / level);
  }

  CountTest worst(Acceptance acceptance) {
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
    double favoured_seen =
        0;  // of the tokens that the law emits only as drafts: a wrong residual adds to these
    double favoured_mass = 0;
    for (size_t x = 0; x < emitted.size(); ++x) {
      if (emitted[x] == 0 && emitted_[x] == 0) continue;
      test(seen += emitted[x], mass += emitted_[x], "a token up to {} is emitted", x);
      if (law_.drawn[x] > 0) continue;
      favoured_seen += emitted[x];
      favoured_mass += emitted_[x];
    }
    test(favoured_seen, favoured_mass, "a token that the drafts favour is emitted", 0);
    if (acceptance == Acceptance::any) return {share_, what_};

    const bool may_be_fewer = acceptance == Acceptance::at_most;
    for (size_t x = 0; x < drawn.size(); ++x) {
      if (!may_be_fewer || drawn[x] < visits_ * law_.drawn[x])
        test(drawn[x], law_.drawn[x], "token {} is the final one", x);
    }
    seen = mass = 0;
    for (const auto& entry : accepted) seen += entry.second;
    for (const StepLaw::Acceptance& one : law_.accepted) {
      const double count = accepted[{one.token, one.next}];
      if (!may_be_fewer || count > visits_ * one.probability)
        test(count, one.probability, "a draft of token {} is accepted", one.token);
      mass += one.probability;
    }
    if (!may_be_fewer || seen > visits_ * mass) test(seen, mass, "some draft is accepted", 0);
    return {share_, what_};
  }

  // The probability that is hardest to test lies next to a half.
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

}  // namespace

CountTest test_counts(const std::vector<Step>& steps, const StepLaw& law, double level,
                      Acceptance acceptance) {
  return GroupTest(steps, law, level).worst(acceptance);
}

double smallest_bias(const std::vector<Step>& steps, const StepLaw& law, double level) {
  return GroupTest(steps, law, level).smallest_bias();
}

}  // namespace attncheck
