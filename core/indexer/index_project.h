// The arguments of `index_project`; docs/operations/indexer.md defines it.
#pragma once

#include "core/arguments.h"

namespace attncheck {

struct Rope {
  int64_t dim = 0;  // r: the first r numbers are rotated
  bool interleaved = false;
  double theta = 10000;
  double yarn_factor = 1;  // 1 is off
  int64_t yarn_original_len = 0;
};

struct IndexProjectArgs {
  static constexpr double kNormEpsilon = 1e-6;
  static inline const Names kInputs{"hidden", "hidden_scale", "q_latent",      "positions",  "wq",
                                    "wk",     "w_gate",       "k_norm_weight", "k_norm_bias"};
  static inline const Names kParams{"rope_dim",    "rope_style",        "rope_theta",
                                    "yarn_factor", "yarn_original_len", "hadamard"};

  Tensor hidden;                       // [T,E]
  std::optional<Tensor> hidden_scale;  // [T,groups]
  Tensor q_latent;                     // [T,Q]
  Tensor positions;                    // [T]
  Tensor wq;                           // [H*d,Q]
  Tensor wk;                           // [d,E]
  Tensor w_gate;                       // [H,E]
  Tensor k_norm_weight;                // [d]
  Tensor k_norm_bias;                  // [d]
  Rope rope;
  bool hadamard = true;
  Params params;  // with defaults filled in

  static IndexProjectArgs read(const Tensors& inputs, const Params& params);
  static IndexProjectArgs read(Arguments& in);  // as a part of a larger operation
  void check_values() const;
  std::vector<Output> outputs() const;

  int64_t tokens() const { return hidden.shape[0]; }
  int64_t hidden_dim() const { return hidden.shape[1]; }
  int64_t latent_dim() const { return q_latent.shape[1]; }
  int64_t heads() const { return w_gate.shape[0]; }
  int64_t head_dim() const { return wk.shape[0]; }
};

}  // namespace attncheck
