// What a contract says of the indexer's projections.
#pragma once

#include "harness/types/contract.h"
#include "reference/indexer/index_project.h"

namespace attncheck {

inline const Names kProjectionFields{"activations", "weights", "truncated", "flushes_subnormals"};

inline reference::ProjectionArithmetic projection_arithmetic(const IndexProjectArgs& args,
                                                             const Contract& contract) {
  const reference::Arithmetic declared = contract.arithmetic_for(args.wq.dtype, DType::bf16);
  reference::ProjectionArithmetic arithmetic{.flush_below = declared.flush_below};
  if (contract.arithmetic.activations == Precision::f32)
    arithmetic.step = reference::ProjectionArithmetic::kWideStep;
  if (contract.arithmetic.weights != Precision::automatic) arithmetic.factors = declared.weights;
  return arithmetic;
}

}  // namespace attncheck
