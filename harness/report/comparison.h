// A comparison of two backends, as text and as JSON.
#pragma once

#include <string>

#include "harness/run/comparison.h"

namespace attncheck {

// Of the operation that was started last.
std::string comparison_text(const Comparison& comparison);

// The report of the run on the new backend, with the comparison added to each case.
std::string to_json(const RunReport& report, const Comparison& comparison);

}  // namespace attncheck
