#include "reference/speculative/block_slack.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "reference/speculative/slack.h"

namespace attncheck::reference {
namespace {

// A product and an approximate division, as in the token rule.
constexpr double kQuotientError = 8 * kEps;

double unless_flushed(double value) { return value < kTiniest ? 0 : value; }

// Of the sum of a residual.
BlockRange mass_range(const ChainRule& rule, BlockRange ratio, bool is_one_hot) {
  BlockRange mass;
  std::vector<double> highest(rule.p.size());
  for (size_t x = 0; x < rule.p.size(); ++x) {
    const BlockRange weight = weight_range(ratio, rule.p[x], rule.q[x]);
    mass.least += weight.least;
    mass.most += highest[x] = weight.most;
  }
  double error = summation_error(highest) + 2 * kEps * mass.most;  // the weights' subtractions too
  if (is_one_hot) {  // a kernel may take r * (1 - p(x)), as if p summed to exactly 1
    const double defect = std::abs(std::accumulate(rule.p.begin(), rule.p.end(), 0.0) - 1);
    error += ratio.most * std::min(defect, summation_error(rule.p) + 4 * kEps);
  }
  return {std::max(mass.least - error, 0.0), mass.most + error};
}

}  // namespace

std::vector<BlockRange> ratio_ranges(const VerifyChainArgs& args, int64_t request) {
  std::vector<BlockRange> ranges{{1, 1}};
  for (int64_t s = 0, drafts = args.drafts(request); s < drafts; ++s) {
    const int64_t draft = args.draft_tokens->integer(request, s);
    const double p = args.target_probs.real(request, s, draft);
    const double q = args.draft_probs ? args.draft_probs->real(request, s, draft) : 1;
    const auto [least, most] = ranges.back();
    BlockRange next;
    if (p > 0 && q > 0 && most > 0) {
      const double lowest = unless_flushed(least * p * (1 - kQuotientError)) / q;
      next = q < kTiniest ? BlockRange{0, 1}
                          : BlockRange{std::min(unless_flushed(lowest), 1.0),
                                       std::min((most * p * (1 + kQuotientError) + kTiniest) / q, 1.0)};
    }
    ranges.push_back(next);
  }
  return ranges;
}

// A product with a ratio of 1 is exact, and no ratio is above that.
BlockRange weight_range(BlockRange ratio, double p, double q) {
  const double least = ratio.least == 1 ? p : ratio.least * p * (1 - 2 * kEps);
  const double most = std::min(ratio.most * p * (1 + 2 * kEps), p);
  return {unless_flushed(least - q), std::max(most - unless_flushed(q), 0.0)};
}

// h rises with the mass and with r. Its denominator may be formed as (mass + 1) - r, which rounds near 1.
BlockRange boundary_range(const VerifyChainArgs& args, int64_t request, int64_t length, BlockRange ratio) {
  if (length == args.drafts(request) || ratio.most == 0) return ratio;
  const BlockRange mass = mass_range(ChainRule(args, request, length), ratio, !args.draft_probs);
  if (ratio.least == 1 && mass.most == 0) return ratio;
  const double least = mass.least / (mass.least + (1 - ratio.least) + 4 * kEps) * (1 - kQuotientError);
  const double denominator = mass.most + (1 - ratio.most) - 4 * kEps;
  const double most = denominator > 0 ? mass.most / denominator * (1 + kQuotientError) : 1;
  // If p sums to 1 then h <= r, so a kernel may fail a coin of r or more without summing.
  return {unless_flushed(std::min(least, ratio.least)), std::min(most, 1.0)};
}

}  // namespace attncheck::reference
