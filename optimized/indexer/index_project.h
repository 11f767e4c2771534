// The front of the indexer: three matrix products, then one kernel that takes each head of q, and each k,
// through LayerNorm, RoPE and the Hadamard transform, and from there to wherever it is wanted.
#pragma once

#include "core/indexer/index_project.h"
#include "core/indexer/quantize.h"
#include "optimized/common/call.h"

namespace attncheck::optimized {

// In device memory. q and k are rounded to bf16 before they are stored or quantized.
struct ProjectionTargets {
  Tensor gate;              // fp32 [T,H]
  std::optional<Tensor> q;  // bf16 [T,H,d]
  std::optional<Tensor> k;  // bf16 [T,d]

  std::optional<BlockScaling> scaling;
  std::optional<Tensor> q_codes;   // [T,H,d], with `scaling` and `q_scales`
  std::optional<Tensor> q_scales;  // fp32 [T,H]
  std::optional<Tensor> weights;   // fp32 [T,H]: the gate times q's scale; with `q_codes`

  // k goes to its slot, quantized if `scaling` is given.
  std::optional<SlotMapping> mapping;
  Tensor cache;  // with `scaling`, an IndexCache's bytes; without, bf16 [pages,P,d]
};

int64_t projection_workspace_bytes(const IndexProjectArgs& args);  // a multiple of 256

// Uses the start of the call's workspace, which is free again once these kernels have run.
void launch_projection(const IndexProjectArgs& args, const ProjectionTargets& targets, const Call& call);

}  // namespace attncheck::optimized
