// The range of each number that an fp32 kernel computes under the block rule; see
// docs/internals/bounds/speculative.md.
#pragma once

#include <vector>

#include "reference/speculative/sampling.h"

namespace attncheck::reference {

struct BlockRange {
  double least = 0;
  double most = 0;
};

// Of r, for each prefix of the request's drafts.
std::vector<BlockRange> ratio_ranges(const VerifyChainArgs& args, int64_t request);

// Of one weight of a residual.
BlockRange weight_range(BlockRange ratio, double p, double q);

// Of h, for the prefix of this length.
BlockRange boundary_range(const VerifyChainArgs& args, int64_t request, int64_t length, BlockRange ratio);

}  // namespace attncheck::reference
