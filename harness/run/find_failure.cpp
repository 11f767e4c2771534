#include "harness/run/find_failure.h"

#include <algorithm>
#include <utility>

namespace attncheck {

SearchResult find_failure(const CaseSource& source, const KernelFn& kernel, int64_t cases,
                          Seconds shrink_time) {
  SearchResult found;
  while (found.cases < cases && !found.failure) {
    CaseResult result = run_case(source, found.cases++, kernel, shrink_time);
    if (result.verdict.outcome == Outcome::pass) {
      ++found.passed;
      found.share = std::max(found.share, result.verdict.share);
    } else if (result.verdict.failed()) {
      found.failure = std::move(result);
    }
  }
  return found;
}

}  // namespace attncheck
