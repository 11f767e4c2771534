// Runs generated cases until one fails.
#pragma once

#include <optional>

#include "harness/run/run_case.h"

namespace attncheck {

struct SearchResult {
  int64_t cases = 0;   // that were run, the failing one too
  int64_t passed = 0;  // and were not weak
  double share = 0;    // of its bound that any pass used, at most
  std::optional<CaseResult> failure;
};

// Stops at the first failure, which is shrunk and diagnosed unless `shrink_time` is 0.
SearchResult find_failure(const CaseSource& source, const KernelFn& kernel, int64_t cases,
                          Seconds shrink_time);

}  // namespace attncheck
