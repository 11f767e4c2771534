// What a run found on a baseline's cases, in words.
#pragma once

#include <string>

#include "harness/report/text.h"

namespace attncheck {

std::string baseline_title(const RunReport& report, const OperationReport& operation);
Lines baseline_lines(const BaselineReport& baseline);

// The first failures, the title, the lines and the gate's verdict. Empty if the operation had no baseline.
std::string baseline_text(const RunReport& report, const OperationReport& operation);

}  // namespace attncheck
