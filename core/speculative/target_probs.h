// The arguments of `target_probs`; docs/operations/speculative.md defines it.
#pragma once

#include <optional>
#include <vector>

#include "core/arguments.h"
#include "core/speculative/tree_limits.h"

namespace attncheck {

// Rejects the sizes of a tensor [B,n,V] that are past the limits.
void expect_rows_of_tokens(const Tensor& rows);

// The target model's scores, which `verify_greedy` takes too.
struct TargetLogits {
  Tensor logits;                     // [B,n,V]
  std::optional<Tensor> bias;        // [B,V]
  std::optional<Tensor> vocab_mask;  // [B,n,ceil(V/32)]

  static TargetLogits read(const Arguments& in);
  void check_row(int64_t request, int64_t node) const;

  // Logit plus bias, or -inf where the mask forbids the token. It reads elements, so it is for the host.
  std::vector<double> scores(int64_t request, int64_t node) const;

  int64_t batch() const { return logits.shape[0]; }
  int64_t nodes() const { return logits.shape[1]; }
  int64_t vocab() const { return logits.shape[2]; }
};

struct TargetProbsArgs : TargetLogits {
  Tensor temperature;           // [B]
  std::optional<Tensor> top_k;  // [B]
  std::optional<Tensor> top_p;  // [B]
  std::optional<Tensor> min_p;  // [B]

  static TargetProbsArgs read(const Tensors& inputs, const Params& params);
  void check_values() const;
  std::vector<Output> outputs() const { return {{"probs", DType::f32, logits.shape}}; }
};

}  // namespace attncheck
