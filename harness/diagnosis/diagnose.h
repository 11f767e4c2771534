// Finds the cause of a failure; docs/diagnosis.md describes how. It reports what goes wrong in itself as a
// diagnosis without a cause, and throws nothing.
#pragma once

#include "harness/diagnosis/diagnosis.h"
#include "harness/diagnosis/lab.h"

namespace attncheck {

inline constexpr Seconds kDiagnosisTime{10};  // for a case from a file

struct Failure {
  Witness smallest;
  std::optional<Witness> unshrunk;
  std::function<Case(int64_t n)> other_case;  // more of the same run, which may fail too
  std::optional<Names> passes;                // "with lk 16": what shrinking found
};

// Without an examiner there is no kernel to experiment on.
Diagnosis diagnose(const Failure& failure, const Examiner& examine, Seconds time);

// Of one case, or nothing unless it failed. `record` is an Examination's.
Diagnosis diagnose(const Case& record, const Verdict& verdict, const Examiner& examine = nullptr);

}  // namespace attncheck
