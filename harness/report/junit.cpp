#include "harness/report/junit.h"

#include "core/error.h"
#include "harness/report/baseline.h"
#include "harness/report/markup.h"
#include "harness/report/text.h"

namespace attncheck {
namespace {

// What keeps a run from passing although no case failed. It is an error, so that a CI server shows it.
std::string error_case(const std::string& suite, std::string_view type, const std::string& message) {
  return fmt::format(
      "    <testcase classname=\"{0}\" name=\"{1}\"><error type=\"{1}\" message=\"{2}\"/></testcase>\n",
      suite, type, markup(message));
}

// The gate judges the stored cases together, so they are one test.
std::string baseline_case(const std::string& suite, const RunReport& report,
                          const OperationReport& operation) {
  const std::string failure = operation.baseline->failure();
  const std::string undecided = operation.baseline->undecided();
  const std::string text = markup(baseline_text(report, operation));
  return fmt::format("    <testcase classname=\"{}\" name=\"baseline\">{}</testcase>\n", suite,
                     !failure.empty() ? fmt::format(R"(<failure type="baseline" message="{}">{}</failure>)",
                                                    markup(failure), text)
                     : !undecided.empty() ? fmt::format(R"(<skipped message="{}"/>)", markup(undecided))
                                          : fmt::format("<system-out>{}</system-out>", text));
}

// A weak case is no pass, and a known failure must not fail the build, so both count as skipped.
std::string junit_suites(const RunReport& report) {
  std::string text;
  for (const OperationReport& operation : report.operations) {
    const std::string suite = markup(operation.op + "." + report.options.backend);
    const std::string undecided = operation.undecided();
    const size_t errors = undecided.empty() ? 0 : 1;
    const std::optional<BaselineReport>& baseline = operation.baseline;
    text += fmt::format(
        "  <testsuite name=\"{}\" tests=\"{}\" failures=\"{}\" errors=\"{}\" skipped=\"{}\" "
        "time=\"{:.3f}\">\n",
        suite, operation.cases.size() + errors + (baseline ? 1 : 0),
        operation.count(Outcome::fail) - operation.known() +
            (baseline && !baseline->failure().empty() ? 1 : 0),
        errors,
        operation.count(Outcome::skip) + operation.count(Outcome::weak) + operation.known() +
            (baseline && !baseline->undecided().empty() ? 1 : 0),
        operation.time.count());
    if (report.options.emulation) {
      text += fmt::format("    <properties><property name=\"emulated\" value=\"{}\"/></properties>\n",
                          markup(report.options.emulation.text));
    }
    for (const CaseRecord& record : operation.cases) {
      const Verdict& verdict = record.result.verdict;
      const std::string origin = record.varied_from ? "varied" : fmt::format("seed {}", report.options.seed);
      text += fmt::format(R"(    <testcase classname="{}" name="{} case {}" time="{:.3f}">)", suite, origin,
                          record.index, record.time.count());
      if (!record.known.empty()) {
        text += fmt::format(R"(<skipped message="known failure: {}"/>)", markup(record.known));
      } else if (verdict.failed()) {
        text += fmt::format(R"(<failure type="{}" message="{}">{}</failure>)", name_of(verdict.kind),
                            markup(record.result.smallest_verdict.detail),
                            markup(failure_text(report, operation.op, record)));
      } else if (verdict.outcome != Outcome::pass) {
        text +=
            fmt::format(R"(<skipped message="{}: {}"/>)", name_of(verdict.outcome), markup(verdict.detail));
      }
      text += "</testcase>\n";
    }
    if (baseline) text += baseline_case(suite, report, operation);
    if (errors > 0) text += error_case(suite, "undecided", undecided);
    std::string notes;
    for (const std::string& note : report.notes) notes += note + "\n";
    notes += text_of(all_failures_lines(operation)) + known_text(report, operation.op);
    if (!notes.empty()) text += fmt::format("    <system-out>{}</system-out>\n", markup(notes));
    text += "  </testsuite>\n";
  }
  for (const auto& [op, reason] : report.left_out) {
    text += fmt::format(
        "  <testsuite name=\"{0}\" tests=\"1\" failures=\"0\" errors=\"0\" skipped=\"1\">\n"
        "    <testcase classname=\"{0}\" name=\"left out\"><skipped message=\"{1}\"/></testcase>\n"
        "  </testsuite>\n",
        markup(op + "." + report.options.backend), markup(reason));
  }
  if (!report.incomplete.empty()) {
    const std::string suite = markup("run." + report.options.backend);
    text += fmt::format(
        "  <testsuite name=\"{}\" tests=\"1\" failures=\"0\" errors=\"1\" skipped=\"0\">\n{}  </testsuite>\n",
        suite, error_case(suite, "incomplete", report.incomplete));
  }
  return text;
}

}  // namespace

std::string to_junit(std::span<const RunReport> reports) {
  std::string text = "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites name=\"attncheck\">\n";
  for (const RunReport& report : reports) text += junit_suites(report);
  return text + "</testsuites>\n";
}

}  // namespace attncheck
