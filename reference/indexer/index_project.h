// `index_project`, and the error that a kernel's arithmetic may give it.
#pragma once

#include "core/indexer/index_project.h"
#include "reference/indexer/hadamard.h"

namespace attncheck::reference {

struct Projections {
  Bounded q;     // [T,H,d]
  Bounded k;     // [T,d]
  Bounded gate;  // [T,H]
};

// The bounds allow a rounding to bf16 after each step, and angles in fp32. `operands` is what the factors of
// fp32 matrix products are rounded to, if anything.
Projections index_project(const IndexProjectArgs& args, const Rounding& operands = {});

}  // namespace attncheck::reference
