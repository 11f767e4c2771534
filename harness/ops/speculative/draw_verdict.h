// The verdict on a final token that is drawn with a given coin, or with given noise.
#pragma once

#include <algorithm>
#include <vector>

#include "harness/types/verdict.h"
#include "reference/speculative/sampling.h"

namespace attncheck {

// `excess` is how far a coin lies on the wrong side of a boundary; `describe` is called on a failure.
template <class Describe>
Verdict within_slack(double excess, double slack, const Describe& describe) {
  if (excess <= slack) return {.share = std::max(excess, 0.0) / slack};
  return {Outcome::fail, FailureKind::wrong, describe(), excess / slack};
}

// The weights of a draw. Under the block rule a kernel's own may lie anywhere from `least` to `most`.
struct FinalWeights {
  reference::WeightedSampler exact;
  std::vector<double> least = exact.weights();
  std::vector<double> most = exact.weights();

  explicit FinalWeights(reference::WeightedSampler sampler) : exact(std::move(sampler)) {}
};

// `p` is the target's row.
Verdict judge_draw(const FinalWeights& weights, const std::vector<double>& p, double coin, int64_t token);

// `q` is the draft's row. Tokens that are alike in p, q and noise tie in every kernel.
Verdict judge_race(const FinalWeights& weights, const std::vector<double>& p, const std::vector<double>& q,
                   const std::vector<double>& noise, int64_t token);

}  // namespace attncheck
