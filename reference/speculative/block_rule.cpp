#include "reference/speculative/block_rule.h"

#include <numeric>

#include "reference/speculative/sampling.h"

namespace attncheck::reference {

std::vector<int64_t> drafts_of(const VerifyChainArgs& args, int64_t request) {
  std::vector<int64_t> drafts(args.drafts(request));
  for (int64_t s = 0; s < std::ssize(drafts); ++s) drafts[s] = args.draft_tokens->integer(request, s);
  return drafts;
}

std::vector<double> block_ratios(const VerifyChainArgs& args, int64_t request,
                                 const std::vector<int64_t>& drafts) {
  std::vector<double> ratios{1};
  for (int64_t s = 0; s < std::ssize(drafts); ++s) {
    const double q = args.draft_probs ? args.draft_probs->real(request, s, drafts[s]) : 1;
    ratios.push_back(next_ratio(ratios.back(), args.target_probs.real(request, s, drafts[s]), q));
  }
  return ratios;
}

double block_boundary(const VerifyChainArgs& args, int64_t request, int64_t length, double ratio) {
  if (length == args.drafts(request) || ratio == 0 || ratio == 1) return ratio;
  const std::vector<double> residual = ChainRule(args, request, length).residual(ratio);
  return inner_boundary(ratio, std::accumulate(residual.begin(), residual.end(), 0.0));
}

}  // namespace attncheck::reference
