// The exact distribution of what the block rule emits. All that it remembers of a prefix is the ratio r, so a
// position and a ratio make a state. docs/internals/operations/speculative.md describes the calculation.
#pragma once

#include "reference/speculative/emission_law.h"

namespace attncheck::reference {

// Visits each state that the rule can accept its way to, in the order of their positions. With `drafting`,
// each draft is drawn from q; without, the request's own are taken as fixed.
//
// Where there are too many ratios, each is rounded up or down to a grid, at odds that keep its mean. That
// rule is lossless if the exact one is, and its mean length is no greater.
void for_each_block_state(const VerifyChainArgs& args, int64_t request, bool drafting,
                          const StepVisitor& visit);

// On the request's own drafts, which leave one state at each position. `rounding` is left to the caller.
Law block_law(const VerifyChainArgs& args, int64_t request);

// How far fp32 arithmetic, and rows that do not sum to 1, can move the chance of one of the rule's outcomes,
// beyond what they can under the token rule.
double block_rounding(const VerifyChainArgs& args, int64_t request);

}  // namespace attncheck::reference
