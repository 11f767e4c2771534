// Results as JUnit XML, with a suite for each operation on each backend.
#pragma once

#include <span>
#include <string>

#include "harness/run/runner.h"

namespace attncheck {

std::string to_junit(std::span<const RunReport> reports);

}  // namespace attncheck
