// What a wrong kernel may have computed, in any operation. An operation adds its own through `hypotheses`.
#pragma once

namespace attncheck {

class HypothesisTester;

// An input or a parameter is misread.
void argument_hypotheses(HypothesisTester& tester);

// The kernel rounds in a way that a model can follow without knowing the operation.
void rounding_hypotheses(HypothesisTester& tester);

}  // namespace attncheck
