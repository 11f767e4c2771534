// The arguments of `verify_sampling` and `verify_chain`; docs/operations/speculative.md defines them.
#pragma once

#include <optional>
#include <vector>

#include "core/speculative/draft_tree.h"

namespace attncheck {

// Coins are inputs, or else the kernel draws them from a seed, for a batch that repeats one request.
struct Coins {
  std::optional<Tensor> coins;        // [B,n], or [B,S] in a chain
  std::optional<Tensor> final_coins;  // [B]
  int64_t seed = 0;

  bool given() const { return coins.has_value(); }
};

struct VerifySamplingArgs : Coins {
  DraftTree tree;
  Tensor target_probs;  // [B,n,V]
  double threshold_single = 1;
  double threshold_acc = 1;
  Params params;  // with defaults filled in

  static VerifySamplingArgs read(const Tensors& inputs, const Params& params);
  void check_values() const;
  std::vector<Output> outputs() const { return tree.outputs(); }

  int64_t batch() const { return target_probs.shape[0]; }
  int64_t vocab() const { return target_probs.shape[2]; }
};

struct VerifyChainArgs : Coins {
  std::optional<Tensor> draft_tokens;  // [B,S]; absent only if the kernel draws them from draft_probs
  Tensor target_probs;                 // [B,S+1,V]
  std::optional<Tensor> draft_probs;   // [B,S,V]
  Params params;

  static VerifyChainArgs read(const Tensors& inputs, const Params& params);
  void check_values() const;
  std::vector<Output> outputs() const;

  int64_t batch() const { return target_probs.shape[0]; }
  int64_t steps() const { return target_probs.shape[1] - 1; }
  int64_t vocab() const { return target_probs.shape[2]; }
};

// The first request whose part of the tensor differs from request 0's, or -1.
int64_t first_other_request(const Tensor& tensor);

}  // namespace attncheck
