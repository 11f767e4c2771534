// What a wrong kernel of sparse MLA may have computed, and which keys its wrong rows really weighed.
#pragma once

namespace attncheck {

class HypothesisTester;

void sparse_mla_hypotheses(HypothesisTester& tester);
void sparse_mla_probes(HypothesisTester& tester);

}  // namespace attncheck
