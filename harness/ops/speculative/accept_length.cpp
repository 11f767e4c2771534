#include "harness/ops/speculative/accept_length.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "reference/speculative/block_law.h"

namespace attncheck {

MeanLength mean_length(const reference::Law& law, int64_t steps) {
  MeanLength length;
  reference::for_each_reached(
      law, [&](int64_t /*node*/, int64_t depth, double reach, const reference::StepLaw& here) {
        for (const auto& accepted : here.accepted) length.mean += reach * accepted.probability;
        if (!here.accepted.empty())
          length.rounding += reach * here.rounding * static_cast<double>(steps - depth);
      });
  return length;
}

MeanLength mean_block_length(const VerifyChainArgs& args) {
  const int64_t drafts = args.drafts(0);
  const reference::Law by_tokens = reference::chain_law(args, 0, true);
  double rounding = reference::block_rounding(args, 0);
  for (int64_t s = 0; s < drafts; ++s) rounding += by_tokens(s, s).rounding;
  MeanLength length{0, rounding * static_cast<double>(drafts)};
  reference::for_each_block_state(
      args, 0, true, [&](int64_t /*node*/, int64_t depth, double reach, const reference::StepLaw& /*here*/) {
        if (depth > 0) length.mean += reach;
      });
  return length;
}

// A bet on each trial's being short multiplies the stake by 1 + rate * (mean - length). Unless the kernel's
// mean is shorter, that is at most 1 on average, so by Markov's inequality the stake seldom grows.
bool AcceptLengths::is_shorter(double level) const {
  constexpr int kRates = 64;  // each 2^-1/2 of the one before, so that one is near the best
  const double mean = of_rule_.mean - of_rule_.rounding;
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
                     of_rule_.mean);
}

}  // namespace attncheck
