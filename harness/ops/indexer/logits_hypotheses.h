#pragma once

namespace attncheck {

class HypothesisTester;

// The roundings that a contract of `index_logits` can declare.
void index_logits_hypotheses(HypothesisTester& tester);
void index_logits_probes(HypothesisTester& tester);

}  // namespace attncheck
