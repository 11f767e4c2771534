// What the shards of a run must agree on, besides its options.
#pragma once

#include <map>
#include <string>

#include "harness/run/run_report.h"

namespace attncheck {

// One for each kind of file that the run read. Its path may differ between machines.
std::map<std::string, std::string> input_checksums(const RunOptions& options, const Selection& selection);

}  // namespace attncheck
