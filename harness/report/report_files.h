// The files that a run writes its reports to.
#pragma once

#include <deque>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "harness/run/kept_files.h"
#include "harness/run/runner.h"

namespace attncheck {

// An empty path asks for no such report.
struct ReportPaths {
  std::filesystem::path json;
  std::filesystem::path junit;
  std::filesystem::path html;
  std::filesystem::path lcov;
};

// For use before the run. Messages call the paths `json`, `junit`, `html` and `lcov`, after `prefix`.
void expect_usable(const ReportPaths& paths, const std::vector<InputFile>& inputs, std::string_view prefix);
void expect_usable(const ReportPaths& paths, const RunOptions& options, const Names& backends,
                   std::string_view prefix);

struct Reporting {
  ReportPaths paths;
  std::function<std::string(const RunReport&)> json_of;  // if given, it stands in for to_json
  ReportSink after_signal;                               // once the files are written
};

// Several runs make a list in JSON.
void write_reports(const std::vector<RunReport>& reports, const Reporting& reporting);

// run_and_deliver, to these files.
std::vector<RunReport> run_and_report(std::deque<LiveReport>& runs, Reporting reporting,
                                      const std::function<void()>& work);

}  // namespace attncheck
