// Finds the cause of a failure; docs/guide/diagnosis.md describes how. It reports what goes wrong in itself
// as a diagnosis without a cause, and throws nothing.
#pragma once

#include "harness/diagnose/rerunner.h"
#include "harness/types/diagnosis.h"

namespace attncheck {

inline constexpr Seconds kDiagnosisTime{10};  // for a case from a file

struct Failure {
  JudgedCase smallest;
  std::optional<JudgedCase> unshrunk;
  std::function<Case(int64_t n)> other_case;  // more of the same run, which may fail too
  std::optional<Names> passes;                // "with lk 16": what shrinking found
};

// Without an examiner there is no kernel to experiment on.
Diagnosis diagnose(const Failure& failure, const Examiner& examine, Seconds time);

// Of one case, or nothing unless it failed. `record` is an CaseCheck's.
Diagnosis diagnose(const Case& record, const Verdict& verdict, const Examiner& examine = nullptr);

}  // namespace attncheck
