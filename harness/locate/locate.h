// Finds the lines of an emulated kernel's source that may hold a failure's bug. docs/internals/mutants.md
// describes how.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "harness/check/case_check.h"
#include "harness/types/diagnosis.h"

namespace attncheck {

inline constexpr size_t kMostSuspectLines = 5;

// Gives case n of some that are like the failing one, or nothing once there are no more.
using CaseList = std::function<std::optional<Case>(int64_t n)>;

struct RelatedCases {
  CaseList simpler;  // one step simpler, and so mostly passing
  CaseList others;   // of the same run
};

// Not if the failure is the launcher's, or leaves no record of the call.
inline bool can_locate(const Verdict& verdict) {
  return verdict.failed() && !verdict.refusal && verdict.kind != FailureKind::hang &&
         verdict.kind != FailureKind::crash;
}

// The likeliest first. The kernel must be emulated.
std::vector<SuspectLine> locate(const Case& failing, const RelatedCases& related, const Contract& contract,
                                const KernelFn& kernel, Seconds time);

}  // namespace attncheck
