#include "harness/run/supports_advice.h"

namespace attncheck {

SupportsAdvice advise_supports(const CaseSource&, const OperationReport&, const KernelFn&, Seconds) {
  return {};
}

}  // namespace attncheck
