// What a wrong kernel may have computed, for each operation that yields an attention state.
#pragma once

namespace attncheck {

class HypothesisTester;

void attention_hypotheses(HypothesisTester& tester);
void cascade_attention_hypotheses(HypothesisTester& tester);
void dcp_attention_hypotheses(HypothesisTester& tester);
void merge_states_hypotheses(HypothesisTester& tester);
void mla_hypotheses(HypothesisTester& tester);

// How codes and their scales may be misread.
void scaled_cache_hypotheses(HypothesisTester& tester);

// Which keys the wrong rows really weighed.
void attention_probes(HypothesisTester& tester);
void cascade_attention_probes(HypothesisTester& tester);
void dcp_attention_probes(HypothesisTester& tester);
void merge_states_probes(HypothesisTester& tester);
void mla_probes(HypothesisTester& tester);

}  // namespace attncheck
