#pragma once

namespace attncheck {

class HypothesisTester;

// The roundings that a contract of `index_logits` can declare.
void index_logits_hypotheses(HypothesisTester& tester);

}  // namespace attncheck
