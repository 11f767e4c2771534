// `index_project`, and the error that a kernel's arithmetic may give it.
#pragma once

#include "core/indexer/index_project.h"
#include "reference/indexer/hadamard.h"
#include "reference/indexer/query_noise.h"

namespace attncheck::reference {

struct Projections {
  Bounded q;     // [T,H,d]
  Bounded k;     // [T,d]
  Bounded gate;  // [T,H]
};

struct ProjectionArithmetic {
  static constexpr Rounding kNarrowStep{0x1p-8, 0x1p-25};   // to bf16, or to fp16, which underflows sooner
  static constexpr Rounding kWideStep{4 * kEps, kTiniest};  // in fp32, with a constant or a fast division

  Rounding step = kNarrowStep;  // of each step's result
  Rounding factors;             // of the matrix products
  double flush_below = 0;       // smaller factors may count as 0
};

// The bounds also allow angles in fp32. `noise`, if given, gets the errors of q.
Projections index_project(const IndexProjectArgs& args, const ProjectionArithmetic& arithmetic = {},
                          const QueryNoise* noise = nullptr);

}  // namespace attncheck::reference
