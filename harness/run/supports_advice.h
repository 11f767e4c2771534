// For a kernel that refuses many cases: a narrower `supports` that holds only cases which it takes.
#pragma once

#include <string>

#include "harness/generate/case_source.h"
#include "harness/types/call.h"

namespace attncheck {

struct OperationReport;

struct SupportsAdvice {
  std::string supports;   // JSON on one line; empty if there is no advice
  std::string unchecked;  // in words: what that leaves out
};

// `time` limits the search, which calls the kernel.
SupportsAdvice advise_supports(const CaseSource& source, const OperationReport& report,
                               const KernelFn& kernel, Seconds time);

}  // namespace attncheck
