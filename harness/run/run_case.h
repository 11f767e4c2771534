// One generated case from start to finish: check it and, if it fails, shrink and diagnose it.
#pragma once

#include <functional>
#include <string>

#include "harness/check/case_check.h"
#include "harness/generate/case_source.h"
#include "harness/types/diagnosis.h"

namespace attncheck {

struct CaseResult {
  Verdict verdict;  // of the case as generated
  std::string summary;
  SettingValues setting_values;
  Names features;
  bool is_empty = false;  // it has nothing to compute, so its pass shows only that the kernel survives it

  // After a failure: the smallest case found that fails in the same way.
  Case smallest;
  Verdict smallest_verdict;
  std::string smallest_summary;
  int64_t shrink_steps = 0;
  Diagnosis diagnosis;
};

// How long a failure may be shrunk. Its diagnosis may take as long again; with 0 there is neither.
using ShrinkTime = std::function<Seconds(const CaseResult& failed)>;

// Whether a failure that has been diagnosed is worth a search for its source lines, which takes as long
// again.
using WantsLines = std::function<bool(const CaseResult& diagnosed)>;

using OnFailure = std::function<void(const CaseResult& failed)>;

// `shrink_time` is asked once, and only if the case fails. `on_failure` is told of the failure at once, and
// again after each step of shrinking.
CaseResult run_case(const CaseSource& source, int64_t index, const KernelFn& kernel,
                    const ShrinkTime& shrink_time, const OnFailure& on_failure = nullptr);
CaseResult run_case(const CaseSource& source, int64_t index, const KernelFn& kernel, Seconds shrink_time);

// For any spec of the source. The diagnosis tries its cause on the cases that follow `index`.
CaseResult run_spec(const CaseSource& source, const rc::Shrinkable<AnySpec>& spec, int64_t index,
                    const KernelFn& kernel, const ShrinkTime& shrink_time, const OnFailure& on_failure,
                    const WantsLines& wants_lines = nullptr);

// The lines that a run would name for this case, which fails on an emulated kernel.
std::vector<SuspectLine> shrink_and_locate(const CaseSource& source, int64_t index, const KernelFn& kernel,
                                           Seconds time);

}  // namespace attncheck
