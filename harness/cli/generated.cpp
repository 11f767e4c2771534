// `run`, `compare` and `gen`: the commands that generate cases.
#include <unistd.h>

#include <cstdio>

#include "core/error.h"
#include "harness/cli/commands.h"
#include "harness/report/comparison.h"
#include "harness/report/text.h"
#include "harness/run/comparison.h"

namespace attncheck::cli {
namespace {

class Printer : public RunObserver {
 public:
  void started(const RunReport& report) override {
    show(printable(run_title(report)) + "\n");
    show(left_out_text(report));
  }

  void case_done(const RunReport& report, const CaseRecord& record) override {
    const OperationReport& operation = report.operations.back();
    if (record.result.verdict.failed() && record.known.empty()) {
      // Every shrunk failure is shown, and a few of the others.
      const bool shown = record.result.shrink_steps > 0 || ++unshrunk_ <= kShownUnshrunk;
      if (shown) show(failure_text(report, operation.op, record));
      hidden_ += shown ? 0 : 1;
    }
    if (!terminal_) return;
    const RunOptions& options = report.options;
    const std::string total =
        options.time ? "" : fmt::format(" of {}", ceil_div(options.cases - options.shard, options.shards));
    fmt::print(stderr, "\r\x1b[K{}: {}{} cases, {} failed", operation.op, operation.cases.size(), total,
               operation.count(Outcome::fail));
  }

  void operation_done(const RunReport& report) override {
    if (hidden_ > 0)
      show(fmt::format("{} saved in {}\n", count_of(hidden_, "more failure"),
                       printable(report.options.out.string())));
    hidden_ = unshrunk_ = 0;
    show(operation_text(report.operations.back()) + known_text(report, report.operations.back().op));
  }

 protected:
  void show(const std::string& text) const {
    if (terminal_) fmt::print(stderr, "\r\x1b[K");
    fmt::print("{}", text);
    std::fflush(stdout);
  }

 private:
  static constexpr int64_t kShownUnshrunk = 3;

  bool terminal_ = isatty(STDERR_FILENO) != 0;
  int64_t unshrunk_ = 0;
  int64_t hidden_ = 0;
};

// As the run on the new backend finishes each case, compares the two on it.
class ComparingPrinter : public Printer {
 public:
  ComparingPrinter(const std::string& old_backend, const RunOptions& options)
      : comparison_(old_backend, options) {}

  void operation_started(const CaseSource& source) override { comparison_.start(source); }

  void case_done(const RunReport& report, const CaseRecord& record) override {
    comparison_.add(record.index);
    Printer::case_done(report, record);
  }

  void operation_done(const RunReport& report) override {
    Printer::operation_done(report);
    show(comparison_text(comparison_));
  }

  const Comparison& comparison() const { return comparison_; }

 private:
  Comparison comparison_;
};

// A backend on which nothing was checked is not hidden by another.
int status_of(const std::vector<RunReport>& reports) {
  int64_t least_checked = INT64_MAX;
  int64_t failed = 0;
  for (const RunReport& report : reports) {
    least_checked = std::min(least_checked, report.count(Outcome::pass) + report.known());
    failed += report.count(Outcome::fail) - report.known();
  }
  return exit_status(least_checked, failed);
}

}  // namespace

int run(const Names& backends, const RunOptions& options, const ReportPaths& paths) {
  expect_usable(paths, options, "--");
  for (size_t i = 0; backends.size() > 1 && i < backends.size(); ++i) {  // so that no run is made in vain
    if (std::ranges::count(backends, backends[i]) > 1) reject("--backend {} is given twice", backends[i]);
    Backend backend(backends[i]);
    in_context(backends[i], [&] {
      select_operations(options, [&](const std::string& op) { return backend.contract(op); });
    });
  }
  fmt::print("{}", unused_entries_text(options, backends));
  Printer printer;
  std::vector<RunReport> reports;
  for (const std::string& backend : backends) {
    RunOptions own = options;
    own.backend = backend;
    if (backends.size() > 1) own.out /= std::to_string(reports.size() + 1);
    reports.push_back(run_backend(own, printer));
  }
  write_reports(reports, paths);
  return status_of(reports);
}

int compare(const std::string& old_backend, RunOptions options, const ReportPaths& paths) {
  expect_usable(paths, options, "--");
  options.jobs = options.jobs.value_or(1);  // others would disturb the times
  fmt::print("{}", unused_entries_text(options, {options.backend}));
  ComparingPrinter printer(old_backend, options);
  const std::vector reports{run_backend(options, printer)};
  write_reports(reports, paths,
                [&](const RunReport& report) { return to_json(report, printer.comparison()); });
  const int status = status_of(reports);
  if (status == kRight && !printer.comparison().compared_any())
    reject("nothing was compared: {} ran none of the cases", old_backend);
  return status;
}

int gen(const CaseOptions& options, const std::string& backend, const Path& folder) {
  std::optional<Backend> opened;
  if (!backend.empty()) opened.emplace(backend);
  const auto contract_of = [&](const std::string& op) { return opened ? opened->contract(op) : "{}"; };
  for (const CaseSource& source : select_operations(options, contract_of).sources) {
    for (int64_t index = 0; index < options.cases; ++index) {
      const CaseCheck check(source.generate(index), source.contract);
      save_case(check.record(), folder / source.file_name(index));
    }
    fmt::print("wrote {} of {} to {}\n", count_of(options.cases, "case"), source.operation->name,
               printable(folder.string()));
  }
  return kRight;
}

}  // namespace attncheck::cli
