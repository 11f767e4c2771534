#include "harness/ops/registry.h"
#include "harness/diagnose/hypotheses.h"
#include "harness/ops/attention/attention.h"
#include "harness/ops/attention/attention_paths.h"
#include "harness/ops/attention/merge_states.h"
#include "harness/ops/attention/split_plan.h"
#include "harness/ops/cache/kv_indices.h"
#include "harness/ops/cache/pad_sequences.h"
#include "harness/ops/cache/write_cache.h"
#include "harness/ops/indexer/hadamard.h"
#include "harness/ops/indexer/index_logits.h"
#include "harness/ops/indexer/index_project.h"
#include "harness/ops/indexer/indexer.h"
#include "harness/ops/indexer/quantize.h"
#include "harness/ops/indexer/topk.h"
#include "harness/ops/mla/mla.h"
#include "harness/ops/speculative/acceptance.h"
#include "harness/ops/speculative/build_tree.h"
#include "harness/ops/speculative/commit.h"
#include "harness/types/operation.h"

namespace attncheck {
namespace {

Operation with(Operation operation, void (*hypotheses)(HypothesisTester&)) {
  operation.hypotheses = hypotheses;
  return operation;
}

}  // namespace

const std::vector<Operation>& operations() {
  // clang-format off
  static const std::vector<Operation> table{
      with(attention_operation(), attention_hypotheses),
      with(merge_states_operation(), merge_states_hypotheses),
      with(cascade_attention_operation(), cascade_attention_hypotheses),
      with(dcp_attention_operation(), dcp_attention_hypotheses),
      split_plan_operation(),
      with(mla_decode_operation(), mla_hypotheses),
      with(mla_prefill_operation(), mla_hypotheses),
      with(sparse_mla_operation(), sparse_mla_hypotheses),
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
      with(topk_operation(), topk_hypotheses),
      indexer_operation(),
      build_tree_operation(),
      with(target_probs_operation(), target_probs_hypotheses),
      verify_greedy_operation(),
      with(verify_sampling_operation(), coin_hypotheses),
      with(verify_chain_operation(), verify_chain_hypotheses),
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
