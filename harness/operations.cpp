#include "harness/attention/attention.h"
#include "harness/attention/attention_paths.h"
#include "harness/attention/kv_indices.h"
#include "harness/attention/merge_states.h"
#include "harness/attention/mla.h"
#include "harness/attention/pad_sequences.h"
#include "harness/attention/split_plan.h"
#include "harness/attention/write_cache.h"
#include "harness/indexer/hadamard.h"
#include "harness/indexer/index_logits.h"
#include "harness/indexer/index_project.h"
#include "harness/indexer/indexer.h"
#include "harness/indexer/quantize.h"
#include "harness/indexer/topk.h"
#include "harness/operation.h"
#include "harness/speculative/acceptance.h"
#include "harness/speculative/build_tree.h"
#include "harness/speculative/commit.h"

namespace attncheck {

const std::vector<Operation>& operations() {
  // clang-format off
  static const std::vector<Operation> table{
      attention_operation(),
      merge_states_operation(),
      cascade_attention_operation(),
      dcp_attention_operation(),
      split_plan_operation(),
      mla_decode_operation(),
      mla_prefill_operation(),
      sparse_mla_operation(),
      write_kv_cache_operation(),
      write_mla_cache_operation(),
      kv_indices_operation(),
      draft_kv_indices_operation(),
      pad_sequences_operation(),
      hadamard_operation(),
      quantize_operation(),
      index_project_operation(),
      write_index_cache_operation(),
      index_logits_operation(),
      topk_operation(),
      indexer_operation(),
      build_tree_operation(),
      target_probs_operation(),
      verify_greedy_operation(),
      verify_sampling_operation(),
      verify_chain_operation(),
      commit_operation(),
      move_kv_operation(),
  };
  // clang-format on
  return table;
}

const Operation& operation_named(std::string_view name) {
  Names names;
  for (const Operation& operation : operations()) names.push_back(operation.name);
  return operations()[enum_named<size_t>("operation", name, names)];
}

}  // namespace attncheck
