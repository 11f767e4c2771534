// `run`, `compare` and `gen`: the commands that generate cases.
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <map>

#include "core/error.h"
#include "harness/cli/commands.h"
#include "harness/report/code_coverage.h"
#include "harness/report/comparison.h"
#include "harness/report/json.h"
#include "harness/report/text.h"
#include "harness/run/comparison.h"

namespace attncheck::cli {
namespace {

class Printer : public RunObserver {
 public:
  void started(const RunReport& report) override {
    show(printable(run_title(report)) + "\n");
    show(selection_text(report));
  }

  void case_done(const RunReport& report, const CaseRecord& record) override {
    const OperationReport& operation = report.operations.back();
    if (record.is_new_failure()) {
      // Every shrunk failure is shown, and a few others of each sort.
      const bool shown =
          record.result.shrink_steps > 0 || ++unshrunk_[sort_of(record.result.verdict)] <= kShownUnshrunk;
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
    if (hidden_ > 0) show(more_failures_text(report, hidden_));
    hidden_ = 0;
    unshrunk_.clear();
    show(summary_text(report, report.operations.back()));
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
  std::map<FailureSort, int64_t> unshrunk_;
  int64_t hidden_ = 0;
};

// As the run on the new backend finishes each case, compares the two on it.
class ComparingPrinter : public Printer {
 public:
  ComparingPrinter(const std::string& old_backend, const RunOptions& options)
      : comparison_(old_backend, options) {}

  void operation_started(const CaseSource& source) override { comparison_.start(source); }

  void case_checked(int64_t index, const AnySpec& spec) override { comparison_.add(index, spec); }

  void operation_done(const RunReport& report) override {
    Printer::operation_done(report);
    show(comparison_text(comparison_.old_backend(), comparison_.operations().back()));
  }

  const Comparison& comparison() const { return comparison_; }

 private:
  Comparison comparison_;
};

// What Printer had yet to show when a signal came.
void print_unfinished(const std::vector<RunReport>& reports) {
  alarm(2);  // ends the process even if nobody reads its output
  const auto report = std::ranges::find_if(reports, [](const RunReport& r) { return !r.incomplete.empty(); });
  if (report == reports.end()) return;
  if (isatty(STDERR_FILENO) != 0) fmt::print(stderr, "\r\x1b[K");
  if (!report->operations.empty()) {
    const OperationReport& operation = report->operations.back();
    for (const CaseRecord& record : operation.cases) {
      if (record.cut_short && record.known.empty())
        fmt::print("{}", failure_text(*report, operation.op, record));
    }
    fmt::print("{}", operation_text(operation));
  }
  complain("incomplete: " + report->incomplete);
}

}  // namespace

int run(const Names& backends, const RunOptions& options, const ReportPaths& paths) {
  expect_usable(paths, options, backends, "--");
  if (backends.size() > 1 && !options.baseline.empty())
    reject("a baseline is of one backend, but --backend is given {} times", backends.size());
  std::deque<LiveReport> runs;
  for (const std::string& backend : backends) {
    if (std::ranges::count(backends, backend) > 1) reject("--backend {} is given twice", backend);
    RunOptions own = options;
    own.backend = backend;
    if (backends.size() > 1) own.out /= std::to_string(runs.size() + 1);
    runs.emplace_back(own);
  }
  return status_of(run_and_report(runs, {paths, nullptr, print_unfinished}, [&] {
    for (size_t i = 0; backends.size() > 1 && i < backends.size(); ++i) {  // so that no run is made in vain
      Backend backend(backends[i], options.emulation);
      in_context(backends[i], [&] {
        select_operations(options, [&](const std::string& op) { return backend.contract(op); });
      });
    }
    fmt::print("{}", unused_entries_text(options, backends));
    Printer printer;
    for (LiveReport& live : runs) {
      run_backend(live, printer);
      fmt::print("{}", code_text(live.report()));
    }
    fmt::print("{}", update_text(runs.front().report()));
  }));
}

int compare(const std::string& old_backend, RunOptions options, const ReportPaths& paths) {
  expect_usable(paths, options, {old_backend, options.backend}, "--");
  options.jobs = options.jobs.value_or(1);  // others would disturb the times
  fmt::print("{}", unused_entries_text(options, {options.backend}));
  std::deque<LiveReport> runs;
  runs.emplace_back(options);
  std::optional<ComparingPrinter> printer;  // which opens both backends, before any operation starts
  const auto json_of = [&](const RunReport& report) {
    return report.operations.empty() ? to_json(report)
                                     : to_json(report, old_backend, printer->comparison().operations());
  };
  const int status = status_of(run_and_report(runs, {paths, json_of, print_unfinished}, [&] {
    run_backend(runs.front(), printer.emplace(old_backend, options));
    fmt::print("{}", code_text(runs.front().report()));
  }));
  if (status == kRight && !printer->comparison().compared_any())
    reject("nothing was compared: {} ran none of the cases", old_backend);
  return status;
}

int gen(const CaseOptions& options, const std::string& backend, const Path& folder) {
  std::optional<Backend> opened;
  if (!backend.empty()) opened.emplace(backend, options.emulation);
  const auto contract_of = [&](const std::string& op) { return opened ? opened->contract(op) : "{}"; };
  const Selection selection = select_operations(options, contract_of);
  for (const std::string& note : selection.notes) fmt::print("{}\n", printable(note));
  for (const CaseSource& source : selection.sources) {
    for (int64_t index = 0; index < options.cases; ++index) {
      const Path path = folder / source.file_name(index);
      expect_nothing_lost(path, Writer::gen, "gen",
                          {{"the contract", options.contract_file},
                           {"the model", options.model},
                           {"the shapes", options.shapes},
                           {"the backend", backend_file(backend)}});
      Case c = CaseCheck(source.generate(index), source.contract).record();
      mark_as_result_of(Writer::gen, c);
      save_case(c, path);
    }
    fmt::print("wrote {} of {} to {}\n", count_of(options.cases, "case"), source.operation->name,
               printable(folder.string()));
  }
  return kRight;
}

}  // namespace attncheck::cli
