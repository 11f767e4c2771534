// A run's results as JSON; docs/guide/command-line.md has the fields.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "harness/run/runner.h"

namespace attncheck {

nlohmann::json to_json(const std::vector<SuspectLine>& lines);
nlohmann::json to_json(const Diagnosis& diagnosis);
std::string to_json(const RunReport& report);

}  // namespace attncheck
