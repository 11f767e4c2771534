// How far a sampled acceptance rule departs from the target, exactly: no coin is tossed.
#pragma once

#include <vector>

#include "core/case_file.h"

namespace attncheck {

// Of one request. Distances are total variations from the target.
struct SamplingBias {
  double bias = 0;  // summed over the nodes, each by its chance of being reached: it bounds the sequence's
  double first_token = 0;
  double accept_length = 0;  // the mean

  // The token that adds most to `bias`.
  struct Furthest {
    int64_t node = 0;
    int64_t token = 0;
    double emitted = 0;
    double target = 0;
  } furthest;
};

// For a case of `verify_sampling` or `verify_chain`, whose coins are ignored and may be absent. A chain's
// drafts are drawn from `draft_probs` if it has them. Rejects bad input.
std::vector<SamplingBias> sampling_bias(const Case& c);

}  // namespace attncheck
