// What an emulated run reached of its kernels' source: as text, as lcov, and in the JSON report.
#pragma once

#include <span>
#include <string>

#include "core/json.h"
#include "harness/run/run_report.h"

namespace attncheck {

// Follows the run's last operation. Empty if no kernel was launched on the emulated GPU.
std::string code_text(const RunReport& report);

std::string to_lcov(std::span<const RunReport> reports);

Json to_json(const SourceCoverage& code);
SourceCoverage code_from(const Json& json);

}  // namespace attncheck
