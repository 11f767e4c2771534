// Whether a kernel's error grew beyond chance. docs/internals/baselines.md gives the rule's reasons.
#pragma once

#include <string>
#include <vector>

#include "harness/run/baseline_report.h"

namespace attncheck {

// Of one case whose bits changed.
struct Growth {
  // One more rounding beside two adds 22%. Another size of tile adds a few percent to the typical case.
  static constexpr double kLeast = 1.1;

  const BaselineRecord* stored = nullptr;
  double factor = 1;  // the new error over the old
  baseline::RowError error;

  bool grew() const { return factor > kLeast; }
  bool shrank() const { return factor < 1 / kLeast; }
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
