// Simple fp32 models of kernels. They work on the tensors as placed, so a wrong address has its real effect.
#pragma once

#include <random>
#include <utility>

#include "core/attention/paging.h"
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
  float divide(float x, float by) const { return options.reciprocals ? x * (1 / by) : x / by; }

  // Null if it is absent.
  const Tensor* input(std::string_view name) const {
    const auto found = inputs.find(name);
    return found == inputs.end() ? nullptr : &found->second;
  }

  template <class T>
  T param(std::string_view name, T otherwise) const {
    const auto found = params.find(name);
    if (found == params.end()) return otherwise;
    if constexpr (std::is_same_v<T, double>) return as_real(found->second).value();
    return std::get<T>(found->second);
  }
  std::string text(std::string_view name, std::string otherwise = "") const {
    return param(name, std::move(otherwise));
  }

  // By `slot_mapping`; negative if the token is not stored.
  int64_t slot_of(int64_t token) const {
    const Tensor& slots = inputs.at("slot_mapping");
    const int64_t slot = token < slots.shape[0] ? slots.integer(token) : -1;
    return slot == param<int64_t>("reserved_slot", -1) ? -1 : slot;
  }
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
void write_kv_cache(const Call& call);
void write_mla_cache(const Call& call);
void compress_kv(const Call& call);
void block_scores(const Call& call);
void quantize(const Call& call);
void write_index_cache(const Call& call);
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
