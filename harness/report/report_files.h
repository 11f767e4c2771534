// The files that a run writes its reports to.
#pragma once

#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "harness/run/runner.h"

namespace attncheck {

// An empty path asks for no such report.
struct ReportPaths {
  std::filesystem::path json;
  std::filesystem::path junit;
  std::filesystem::path html;
};

// For use before the run. Messages call the paths `json`, `junit` and `html`, after `prefix`.
void expect_usable(const ReportPaths& paths, const RunOptions& options, std::string_view prefix);

using JsonWriter = std::function<std::string(const RunReport&)>;

// Several runs make a list of JSON reports. `json_of`, if given, stands in for to_json.
void write_reports(std::span<const RunReport> reports, const ReportPaths& paths,
                   const JsonWriter& json_of = nullptr);

}  // namespace attncheck
