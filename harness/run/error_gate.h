// Whether a kernel's error grew beyond chance. docs/internals/baselines.md gives the rule's reasons.
#pragma once

#include <string>
#include <vector>

#include "harness/run/baseline_report.h"

namespace attncheck {

// Of one case whose bits changed.
struct Growth {
  const BaselineRecord* stored = nullptr;
  double factor = 1;  // the new error over the old
  baseline::RowError error;

  // One more rounding adds 22% beside those of the weights and the output, and 41% beside the first alone.
  // Another size of tile adds less than half of that.
  double least() const { return error.in_fp32 ? 1.2 : 1.1; }
  bool grew() const { return factor > least(); }
  bool shrank() const { return factor < 1 / least(); }
};

struct ErrorGate {
  std::string subject;          // the measure that decides, in words: "the error of the LSE"
  std::vector<Growth> growths;  // by that measure, in the order of the cases
  std::string failure;          // why the gate fails, or empty
  std::string doubt;            // why it can neither fail nor pass, or empty
};

// The result points into `cases`.
ErrorGate error_gate(const std::vector<BaselineRecord>& cases);

}  // namespace attncheck
