// Calls a kernel to learn which cases it refuses.
#pragma once

#include <map>
#include <string>

#include "harness/generate/case_source.h"
#include "harness/run/supports_limits.h"
#include "harness/types/call.h"

namespace attncheck {

struct OperationReport;

struct FoundLimits {
  SettingLimits limits;          // empty if none were found and verified
  bool is_finished = false;      // there was time to ask every question
  bool leaves_refusals = false;  // that no limit excludes without a faulty case, or without most of the rest
  bool has_faults = false;       // the kernel also failed in another way than by refusing
  // By setting: an error that only its limit leaves out, and that no check of the kernel's seems to raise.
  std::map<size_t, std::string> accidents;
};

// Starts from the report's cases. The limits exclude no case, of those or of its own, in which the kernel
// failed in another way than by refusing.
FoundLimits search_limits(const CaseSource& source, const OperationReport& report, const KernelFn& kernel,
                          Seconds time);

}  // namespace attncheck
