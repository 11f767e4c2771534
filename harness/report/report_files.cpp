#include "harness/report/report_files.h"

#include <algorithm>
#include <map>
#include <utility>

#include "core/error.h"
#include "core/files.h"
#include "harness/report/code_coverage.h"
#include "harness/report/html.h"
#include "harness/report/json.h"
#include "harness/report/junit.h"

namespace attncheck {
namespace {

namespace fs = std::filesystem;

std::vector<InputFile> inputs_of(const RunOptions& options, const Names& backends) {
  std::vector<InputFile> inputs{{"the list of known failures", options.known_failures_file},
                                {"the contract", options.contract_file},
                                {"the model", options.model},
                                {"the shapes", options.shapes}};
  for (const KnownFailure& known : options.known_failures)
    inputs.push_back({"the case of a known failure", known.saved});
  for (const std::string& backend : backends) inputs.push_back({"the backend", backend_file(backend)});
  return inputs;
}

fs::path resolved(const fs::path& path) { return weakly_canonical(absolute(path)); }

// Each with the option that names it.
std::vector<std::pair<std::string, fs::path>> asked_for(const ReportPaths& paths, std::string_view prefix) {
  std::vector<std::pair<std::string, fs::path>> asked;
  for (const auto& [option, path] :
       {std::pair{"json", paths.json}, {"junit", paths.junit}, {"html", paths.html}, {"lcov", paths.lcov}}) {
    if (!path.empty()) asked.emplace_back(fmt::format("{}{}", prefix, option), path);
  }
  return asked;
}

}  // namespace

// The run may have taken hours, so each path is looked at again, and one that fails does not stop the others.
void write_reports(const std::vector<RunReport>& reports, const Reporting& reporting) {
  Names errors;
  const auto write = [&](const fs::path& path, const std::function<std::string()>& text) {
    if (path.empty()) return;
    try {
      expect_nothing_lost(path, Writer::report, "the report");
      write_text_file(path, text());
    } catch (const BadInput& error) {
      errors.emplace_back(error.what());
    }
  };
  write(reporting.paths.json, [&] {
    Names each;
    for (const RunReport& report : reports)
      each.push_back(reporting.json_of ? reporting.json_of(report) : to_json(report));
    return each.size() == 1 ? each[0] : "[\n" + join(each, ",\n") + "]\n";
  });
  write(reporting.paths.junit, [&] { return to_junit(reports); });
  write(reporting.paths.html, [&] { return to_html(reports); });
  write(reporting.paths.lcov, [&] { return to_lcov(reports); });
  if (!errors.empty()) reject("{}", join(errors, "; "));
}

void expect_usable(const ReportPaths& paths, const std::vector<InputFile>& inputs, std::string_view prefix) {
  std::map<fs::path, std::string> taken;
  for (const auto& [who, path] : asked_for(paths, prefix)) {
    expect_nothing_lost(path, Writer::report, who, inputs);
    const fs::path target = resolved(path);
    if (target.extension() == ".safetensors")  // such as a reproducer that the run has yet to save
      reject("{} is {}, which is a name for a case file", who, path.string());
    const auto [earlier, is_new] = taken.emplace(target, who);
    if (!is_new) reject("{} and {} name the same file", earlier->second, who);
  }
}

void expect_usable(const ReportPaths& paths, const RunOptions& options, const Names& backends,
                   std::string_view prefix) {
  if (!paths.lcov.empty() && !options.emulation)
    reject("{0}lcov needs {0}emulate, since only the emulated GPU sees which lines a kernel reaches", prefix);
  expect_usable(paths, inputs_of(options, backends), prefix);
  for (const auto& [who, path] : asked_for(paths, prefix)) {
    const fs::path target = resolved(path);
    if (const fs::path out = resolved(options.out); std::ranges::mismatch(target, out).in1 == target.end())
      reject("{} is {}, which {}out needs as a folder", who, path.string(), prefix);
    if (!options.baseline.empty() && target == resolved(options.baseline))
      reject("{} and {}baseline name the same file", who, prefix);
  }
}

std::vector<RunReport> run_and_report(std::deque<LiveReport>& runs, Reporting reporting,
                                      const std::function<void()>& work) {
  for (fs::path* path :
       {&reporting.paths.json, &reporting.paths.junit, &reporting.paths.html, &reporting.paths.lcov}) {
    if (!path->empty()) *path = absolute(*path);  // a kernel in this process may change directory
  }
  const ReportSink write = [&](const std::vector<RunReport>& reports) { write_reports(reports, reporting); };
  return run_and_deliver(runs, work, write, reporting.after_signal);
}

}  // namespace attncheck
