// The operations that our backends have.
#pragma once

#include <vector>

#include "optimized/common/call.h"

namespace attncheck::optimized {

Launcher attention_launcher();
Launcher merge_states_launcher();
Launcher write_kv_cache_launcher();
Launcher write_mla_cache_launcher();
Launcher hadamard_launcher();
Launcher quantize_launcher();
Launcher index_project_launcher();
Launcher write_index_cache_launcher();
Launcher topk_launcher();
Launcher cascade_attention_launcher();
Launcher dcp_attention_launcher();
Launcher split_plan_launcher();
Launcher kv_indices_launcher();
Launcher draft_kv_indices_launcher();
Launcher pad_sequences_launcher();
Launcher build_tree_launcher();
Launcher commit_launcher();
Launcher move_kv_launcher();
Launcher verify_greedy_launcher();
Launcher target_probs_launcher();
Launcher verify_sampling_launcher();
Launcher verify_chain_launcher();
Launcher mla_decode_launcher();
Launcher mla_prefill_launcher();
Launcher sparse_mla_launcher();
Launcher index_logits_launcher();
Launcher indexer_launcher();
Launcher primitives_launcher();

inline std::vector<Launcher> launchers() {
  // clang-format off
  return {
      attention_launcher(),
      merge_states_launcher(),
      write_kv_cache_launcher(),
      write_mla_cache_launcher(),
      hadamard_launcher(),
      quantize_launcher(),
      index_project_launcher(),
      write_index_cache_launcher(),
      topk_launcher(),
      cascade_attention_launcher(),
      dcp_attention_launcher(),
      split_plan_launcher(),
      kv_indices_launcher(),
      draft_kv_indices_launcher(),
      pad_sequences_launcher(),
      build_tree_launcher(),
      commit_launcher(),
      move_kv_launcher(),
      verify_greedy_launcher(),
      target_probs_launcher(),
      verify_sampling_launcher(),
      verify_chain_launcher(),
      mla_decode_launcher(),
      mla_prefill_launcher(),
      sparse_mla_launcher(),
      index_logits_launcher(),
      indexer_launcher(),
      primitives_launcher(),
  };
  // clang-format on
}

}  // namespace attncheck::optimized
