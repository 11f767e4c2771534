// What a wrong kernel may have computed. operations.cpp gives each operation its own.
#pragma once

namespace attncheck {

class Inquiry;

// For every operation.
void argument_hypotheses(Inquiry& inquiry);  // an input or a parameter is misread
void contract_hypotheses(Inquiry& inquiry);  // the kernel has another convention, or coarser arithmetic

void attention_hypotheses(Inquiry& inquiry);
void cascade_attention_hypotheses(Inquiry& inquiry);
void dcp_attention_hypotheses(Inquiry& inquiry);
void mla_hypotheses(Inquiry& inquiry);
void sparse_mla_hypotheses(Inquiry& inquiry);
void merge_states_hypotheses(Inquiry& inquiry);
void topk_hypotheses(Inquiry& inquiry);
void target_probs_hypotheses(Inquiry& inquiry);
void coin_hypotheses(Inquiry& inquiry);
void verify_chain_hypotheses(Inquiry& inquiry);

}  // namespace attncheck
