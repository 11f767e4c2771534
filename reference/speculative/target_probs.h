#pragma once

#include <vector>

#include "core/speculative/target_probs.h"

namespace attncheck::reference {

// A request's settings, with what is off made harmless.
struct Sampler {
  double temperature = 1;
  int64_t top_k = 0;  // from 1 to V
  double top_p = 1;   // off if 1
  double min_p = 0;   // off if 0

  static Sampler of(const TargetProbsArgs& args, int64_t request);
  std::vector<double> probabilities(const std::vector<double>& scores) const;
};

Tensors target_probs(const TargetProbsArgs& args);

}  // namespace attncheck::reference
