// `run`, `compare` and `gen`: the commands that generate cases.
#include <unistd.h>

#include <cstdio>

#include "core/error.h"
#include "harness/cli/commands.h"
#include "harness/comparison.h"
#include "harness/report.h"

namespace attncheck::cli {
namespace {

class Printer : public RunObserver {
 public:
  void started(const RunReport& report) override {
    const RunOptions& options = report.options;
    show(fmt::format("{}{}, seed {}, size {}{}\n", printable(options.backend),
                     report.device.empty() ? "" : ": " + printable(report.device), options.seed,
                     kSizeNames[static_cast<size_t>(options.size.value_or(Size::quick))],
                     options.shards == 1 ? "" : fmt::format(", shard {}/{}", options.shard, options.shards)));
    show(left_out_text(report));
  }

  void case_done(const RunReport& report, const CaseRecord& record) override {
    const OperationReport& operation = report.operations.back();
    if (record.result.verdict.failed()) {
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
    show(operation_text(report.operations.back()));
  }

  virtual std::string json_of(const RunReport& report) const { return to_json(report); }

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
    show(comparison_.text());
  }

  std::string json_of(const RunReport& report) const override {
    return comparison_.added_to(to_json(report));
  }

  bool compared_any() const { return comparison_.compared_any(); }

 private:
  Comparison comparison_;
};

int run_with(Printer& printer, const RunOptions& options, const Path& json, const Path& junit) {
  for (const Path& path : {json, junit}) {
    if (!path.empty()) expect_writable(path);
  }
  if (!json.empty() && !junit.empty() &&
      absolute(json).lexically_normal() == absolute(junit).lexically_normal())
    reject("--json and --junit name the same file");
  const RunReport report = run_cases(options, printer);
  if (!json.empty()) write_text_file(json, printer.json_of(report));
  if (!junit.empty()) write_text_file(junit, to_junit(report));
  return exit_status(report.count(Outcome::pass), report.count(Outcome::fail));
}

}  // namespace

int run(const RunOptions& options, const Path& json, const Path& junit) {
  Printer printer;
  return run_with(printer, options, json, junit);
}

int compare(const std::string& old_backend, RunOptions options, const Path& json, const Path& junit) {
  options.jobs = options.jobs.value_or(1);  // others would disturb the times
  ComparingPrinter printer(old_backend, options);
  const int status = run_with(printer, options, json, junit);
  if (status == kRight && !printer.compared_any())
    reject("nothing was compared: {} ran none of the cases", old_backend);
  return status;
}

int gen(const CaseOptions& options, const std::string& backend, const Path& folder) {
  std::optional<Backend> opened;
  if (!backend.empty()) opened.emplace(backend);
  const auto contract_of = [&](const std::string& op) { return opened ? opened->contract(op) : "{}"; };
  for (const CaseSource& source : select_operations(options, contract_of).sources) {
    for (int64_t index = 0; index < options.cases; ++index) {
      const Examination examination(source.generate(index), source.contract);
      save_case(examination.record(), folder / source.file_name(index));
    }
    fmt::print("wrote {} of {} to {}\n", count_of(options.cases, "case"), source.operation->name,
               printable(folder.string()));
  }
  return kRight;
}

}  // namespace attncheck::cli
