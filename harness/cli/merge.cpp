// `merge`: the shards of a run, as the whole run.
#include "core/error.h"
#include "harness/cli/commands.h"
#include "harness/report/code_coverage.h"
#include "harness/report/comparison.h"
#include "harness/report/json.h"
#include "harness/report/shards.h"
#include "harness/report/text.h"

namespace attncheck::cli {

int merge(const std::vector<Path>& files, const ReportPaths& paths) {
  std::vector<InputFile> inputs;
  for (const Path& file : files) inputs.push_back({"a shard's report", file});
  expect_usable(paths, inputs, "--");
  std::vector<SavedReport> merged = merge_shards(files);
  std::vector<RunReport> reports;
  for (SavedReport& saved : merged) reports.push_back(std::move(saved.run));
  if (!paths.lcov.empty() && !reports[0].options.emulation)
    reject("--lcov needs shards that were run with --emulate");

  const std::string& old_backend = merged[0].old_backend;
  const std::vector<ComparedOperation>& compared = merged[0].compared;
  for (const RunReport& report : reports) {
    fmt::print("{}, from {}\n{}", printable(run_title(report)), count_of(std::ssize(files), "shard"),
               selection_text(report));
    for (size_t i = 0; i < report.operations.size(); ++i) {
      const OperationReport& operation = report.operations[i];
      fmt::print("{}{}", first_failures_text(report, operation), summary_text(report, operation));
      if (i < compared.size()) fmt::print("{}", comparison_text(old_backend, compared[i]));
    }
    fmt::print("{}", code_text(report));
  }
  write_reports(reports, {paths, [&](const RunReport& report) {
                            return old_backend.empty() ? to_json(report)
                                                       : to_json(report, old_backend, compared);
                          }});
  return status_of(reports);
}

}  // namespace attncheck::cli
