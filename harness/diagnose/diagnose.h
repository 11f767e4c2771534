// Finds the cause of a failure; docs/guide/diagnosis.md describes how. It reports what goes wrong in itself
// as a diagnosis without a cause, and throws nothing but Interrupted.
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
  std::optional<JudgedCase> previous;         // before the last step of shrinking, unless that is `unshrunk`
};

// Without a kernel, there are no experiments.
Diagnosis diagnose(const Failure& failure, const Contract& contract, const KernelFn& kernel, Seconds time);

// Of one case, which `check` has run or judged. It is empty unless the verdict is a failure.
Diagnosis diagnose(const CaseCheck& check, const Verdict& verdict, const KernelFn& kernel = nullptr);

}  // namespace attncheck
