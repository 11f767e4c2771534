#pragma once

namespace attncheck {

class HypothesisTester;

// What a wrong top-k kernel may have computed.
void topk_hypotheses(HypothesisTester& tester);

}  // namespace attncheck
