#pragma once

#include <span>

#include "harness/run/runner.h"

namespace attncheck {

// One page for the runs of one or more backends. It has no script, and refers to nothing outside itself.
std::string to_html(std::span<const RunReport> reports);

}  // namespace attncheck
