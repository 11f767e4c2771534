#include "harness/ops/speculative/accept_length.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace attncheck {

AcceptLengths::AcceptLengths(std::vector<double> trials_by_length, const reference::Law& law)
    : trials_by_length_(std::move(trials_by_length)) {
  reference::for_each_reached(
      law, [&](int64_t /*node*/, int64_t depth, double reach, const reference::StepLaw& here) {
        for (const auto& accepted : here.accepted) of_rule_ += reach * accepted.probability;
        const auto drafts_left = static_cast<double>(std::ssize(trials_by_length_) - 1 - depth);
        if (!here.accepted.empty()) rounding_ += reach * here.rounding * drafts_left;
      });
}

// A bet on each trial's being short multiplies the stake by 1 + rate * (mean - length). Unless the kernel's
// mean is shorter, that is at most 1 on average, so by Markov's inequality the stake seldom grows.
bool AcceptLengths::is_shorter(double level) const {
  constexpr int kRates = 64;  // each 2^-1/2 of the one before, so that one is near the best
  const double mean = of_rule_ - rounding_;
  const auto longest = static_cast<double>(trials_by_length_.size() - 1);
  if (mean <= 0) return false;
  for (int i = 1; i <= kRates; ++i) {
    const double rate =
        std::exp2(-0.5 * i) / std::max(longest - mean, 0x1p-20);  // never loses the whole stake
    double gain = 0;
    for (size_t length = 0; length < trials_by_length_.size(); ++length)
      gain += trials_by_length_[length] * std::log1p(rate * (mean - static_cast<double>(length)));
    if (gain > std::log(kRates / level)) return true;
  }
  return false;
}

std::string AcceptLengths::describe() const {
  double trials = 0;
  double accepted = 0;
  for (size_t length = 0; length < trials_by_length_.size(); ++length) {
    trials += trials_by_length_[length];
    accepted += trials_by_length_[length] * static_cast<double>(length);
  }
  return fmt::format("mean acceptance length {:.3f}, against {:.3f} for our rule", accepted / trials,
                     of_rule_);
}

}  // namespace attncheck
