// The arguments of `verify_sampling` and `verify_chain`; docs/operations/speculative.md defines them.
#pragma once

#include <optional>
#include <vector>

#include "core/speculative/draft_tree.h"

namespace attncheck {

// Coins are inputs, or else the kernel draws them from a seed, for a batch that repeats one request.
struct Coins {
  std::optional<Tensor> coins;        // [B,n], or [B,S] in a chain
  std::optional<Tensor> final_coins;  // [B]; absent too if a chain has `noise`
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

enum class AcceptanceRule : uint8_t { token, block };
inline const Names kAcceptanceRules{"token", "block"};

struct VerifyChainArgs : Coins {
  std::optional<Tensor> draft_tokens;  // [B,S]; absent only if the kernel draws them from draft_probs
  Tensor target_probs;                 // [B,S+1,V]
  std::optional<Tensor> draft_probs;   // [B,S,V]
  std::optional<Tensor> draft_lens;    // [B]
  std::optional<Tensor> greedy;        // [B]
  std::optional<Tensor> noise;         // [B,V]
  std::optional<Tensor> bonus_tokens;  // [B]
  AcceptanceRule rule = AcceptanceRule::token;
  Params params;

  static VerifyChainArgs read(const Tensors& inputs, const Params& params);
  void check_values() const;
  std::vector<Output> outputs() const;

  int64_t batch() const { return target_probs.shape[0]; }
  int64_t steps() const { return target_probs.shape[1] - 1; }
  int64_t vocab() const { return target_probs.shape[2]; }

  // These read elements, so they are for the host.
  int64_t draft_len(int64_t request) const;  // its entry of draft_lens, or S
  int64_t drafts(int64_t request) const;     // n: as many, or those before the first -1
  bool is_greedy(int64_t request) const { return greedy && greedy->integer(request) != 0; }
  bool is_cut_short(int64_t request) const { return drafts(request) < draft_len(request); }
  bool has_bonus(int64_t request) const { return bonus_tokens && !is_cut_short(request); }

  // How many of the request's rows are read. The others may hold anything.
  int64_t target_rows(int64_t request) const { return drafts(request) + (has_bonus(request) ? 0 : 1); }
  int64_t sampled_drafts(int64_t request) const { return is_greedy(request) ? 0 : drafts(request); }

  // Whether the last token may have to be drawn.
  bool draws(int64_t request) const { return !is_greedy(request) && target_rows(request) > 0; }
};

// The first request whose part of the tensor differs from request 0's, or -1.
int64_t first_other_request(const Tensor& tensor);

}  // namespace attncheck
