// Given how many trials reach a node, the count of any outcome there is binomial. Each count is held to
// Chernoff's bound, which needs no large sample, and the false-alarm rate is split among all the counts.
#pragma once

#include <string>
#include <vector>

#include "reference/speculative/emission_law.h"

namespace attncheck {

inline constexpr double kMisses = 0.01;  // the smallest bias seen is missed this often at most

// How often a kernel may accept each draft, beside the law. It must always emit each token as often.
enum class Acceptance : uint8_t { any, at_most, equal };

struct CountTest {
  double share = 0;  // of the count that is furthest out; above 1 it fails
  std::string what;  // describes that count
};

// `level` is these steps' part of the false-alarm rate.
CountTest test_counts(const std::vector<reference::Step>& steps, const reference::StepLaw& law, double level,
                      Acceptance acceptance);

// The least change in any probability that this test would see.
double smallest_bias(const std::vector<reference::Step>& steps, const reference::StepLaw& law, double level);

}  // namespace attncheck
