// `mutate`: what the cases would miss in a kernel.
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "core/error.h"
#include "core/files.h"
#include "harness/cli/commands.h"
#include "harness/report/mutation.h"

namespace attncheck::cli {

int mutate(MutationOptions options, const Path& json) {
  RunOptions& run = options.run;
  if (run.backend.empty()) run.backend = Backend::best_available(run.emulation);
  expect_usable({.json = json}, run, {run.backend}, "--");
  const bool is_terminal = isatty(STDERR_FILENO) != 0;
  const auto show_progress = [&](const std::string& text) {
    if (is_terminal) fmt::print(stderr, "\r\x1b[K{}", text);
  };
  const auto show_report = [&](const MutationReport& report) {
    show_progress("");
    fmt::print("{}", mutation_text(report));
    std::fflush(stdout);
  };
  const std::vector<MutationReport> reports = run_mutants(options, {show_progress, show_report});
  if (!json.empty()) {
    expect_nothing_lost(json, Writer::report, "the report");
    write_text_file(json, mutation_json(options, reports));
  }
  for (const MutationReport& report : reports) {
    if (report.usable_cases == 0)
      return exit_status(0, report.op + ": the kernel as compiled passes no case; see attncheck run");
    if (report.possible == 0)
      return exit_status(0, report.op + ": no case launched a kernel on the emulated GPU");
  }
  const auto has_mutants = [](const MutationReport& report) { return !report.mutants.empty(); };
  return exit_status(0,
                     std::ranges::any_of(reports, has_mutants) ? "" : "no launched kernel has those mutants");
}

}  // namespace attncheck::cli
