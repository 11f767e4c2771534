// Block verification (arXiv 2403.10444). A prefix of the drafts has a ratio r, and a boundary h for its coin.
#pragma once

#include <algorithm>
#include <vector>

#include "core/speculative/sampling.h"

namespace attncheck::reference {

// r after one more draft, whose probabilities are p and q.
inline double next_ratio(double ratio, double p, double q) {
  return q > 0 ? std::min(1.0, ratio * p / q) : 0;
}

// h of a prefix that another draft follows. `mass` is the sum of its residual.
inline double inner_boundary(double ratio, double mass) {
  return ratio == 1 ? 1 : mass / (mass + (1 - ratio));
}

// The request's own drafts.
std::vector<int64_t> drafts_of(const VerifyChainArgs& args, int64_t request);

// r of each prefix of `drafts`, from the empty one on.
std::vector<double> block_ratios(const VerifyChainArgs& args, int64_t request,
                                 const std::vector<int64_t>& drafts);

// h of the prefix of this length, whose r is `ratio`.
double block_boundary(const VerifyChainArgs& args, int64_t request, int64_t length, double ratio);

}  // namespace attncheck::reference
