// What a wrong kernel may have computed. operations.cpp gives each operation its own.
#pragma once

namespace attncheck {

class HypothesisTester;

// For every operation.
void argument_hypotheses(HypothesisTester& tester);  // an input or a parameter is misread
void contract_hypotheses(
    HypothesisTester& tester);  // the kernel has another convention, or coarser arithmetic

void attention_hypotheses(HypothesisTester& tester);
void cascade_attention_hypotheses(HypothesisTester& tester);
void dcp_attention_hypotheses(HypothesisTester& tester);
void mla_hypotheses(HypothesisTester& tester);
void sparse_mla_hypotheses(HypothesisTester& tester);
void merge_states_hypotheses(HypothesisTester& tester);
void topk_hypotheses(HypothesisTester& tester);
void target_probs_hypotheses(HypothesisTester& tester);
void coin_hypotheses(HypothesisTester& tester);
void verify_chain_hypotheses(HypothesisTester& tester);

}  // namespace attncheck
