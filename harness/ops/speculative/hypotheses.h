// What a wrong sampling kernel may have computed.
#pragma once

namespace attncheck {

class HypothesisTester;

void target_probs_hypotheses(HypothesisTester& tester);
void coin_hypotheses(HypothesisTester& tester);
void verify_chain_hypotheses(HypothesisTester& tester);

}  // namespace attncheck
