// The exact distribution of what a sampled rule emits. A rule's outcome is constant between its boundaries,
// so the integral over a coin is a sum: the rule is run once in each interval, and weighted by its length.
#pragma once

#include <functional>
#include <vector>

#include "reference/speculative/sampling.h"

namespace attncheck::reference {

// Coins may lie on a grid of 2^-23, and an interval has two ends; a decision and a draw make four.
inline constexpr double kCoinGrid = 4 * 0x1p-23;

// What happens at a node or position, given that it is reached.
struct StepLaw {
  struct Acceptance {
    int64_t token;
    int64_t next;
    double probability;
  };

  std::vector<double> target;  // divided by its sum
  std::vector<Acceptance> accepted;
  std::vector<double> drawn;  // the probability of ending here with each token
  double rounding = 0;        // how far fp32 arithmetic and coins can move the probability of an outcome

  std::vector<double> emitted() const;  // of each token, either way
};

// Of one request. `depth` is the number of drafts accepted before the node.
using Law = std::function<StepLaw(int64_t node, int64_t depth)>;

// `reach` is the chance that the rule gets to the node.
using StepVisitor = std::function<void(int64_t node, int64_t depth, double reach, const StepLaw&)>;

// Visits each node that the rule can reach, parents first.
void for_each_reached(const Law& law, const StepVisitor& visit);

// With the target `p`, and no outcome yet.
StepLaw law_of_target(std::vector<double> p);

// These refer to `args`, and ignore its coins.

// With `distinct_only`, a child is passed over if an earlier sibling has its token.
Law tree_law(const VerifySamplingArgs& args, int64_t request, bool distinct_only = false);

// Of the token rule. With `drafting`, each draft is drawn from q; without, the request's own are taken as
// fixed.
Law chain_law(const VerifyChainArgs& args, int64_t request, bool drafting);

}  // namespace attncheck::reference
