// A comparison of two backends, as text and as JSON.
#pragma once

#include <string>

#include "harness/run/comparison.h"

namespace attncheck {

std::string comparison_text(const std::string& old_backend, const ComparedOperation& operation);

// The report of the run on the new backend, with the comparison added to each case.
std::string to_json(const RunReport& report, const std::string& old_backend,
                    const std::vector<ComparedOperation>& operations);

}  // namespace attncheck
