// Simple fp32 models of kernels. They work on the tensors as placed, so a wrong address has its real effect.
#pragma once

#include <random>
#include <utility>

#include "core/tensor.h"
#include "core/value.h"
#include "faults/model.h"

namespace attncheck::faults {

struct Call {
  Tensors inputs;
  Tensors outputs;
  Params params;
  Tensor workspace;
  Fault fault = Fault::none;
  ModelOptions options;

  bool has(Fault some) const { return fault == some; }
};

// Stands in for the order in which a device's threads arrive, which differs from call to call.
inline std::mt19937_64& arrival() {
  static std::mt19937_64 random;  // NOLINT(bugprone-random-generator-seed): a run must repeat
  return random;
}

void attention(const Call& call);
void cascade_attention(const Call& call);
void merge_states(const Call& call);
void mla_decode(const Call& call);
void mla_prefill(const Call& call);
void sparse_mla(const Call& call);
void write_mla_cache(const Call& call);
void index_logits(const Call& call);
void topk(const Call& call);
void indexer(const Call& call);
void target_probs(const Call& call);
void verify_greedy(const Call& call);
void verify_sampling(const Call& call);
void verify_chain(const Call& call);

// Bytes of workspace.
int64_t split_workspace(const Call& call);
int64_t indexer_workspace(const Call& call);

}  // namespace attncheck::faults
