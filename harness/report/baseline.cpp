#include "harness/report/baseline.h"

#include <algorithm>
#include <map>
#include <span>

#include "core/error.h"
#include "harness/run/error_gate.h"
#include "harness/run/shared_features.h"

namespace attncheck {
namespace {

using Records = std::vector<const BaselineRecord*>;

template <class Test>
Records stored_cases_that(const BaselineReport& baseline, Test test) {
  Records found;
  for (const BaselineRecord& stored : baseline.cases) {
    if (std::invoke(test, stored)) found.push_back(&stored);
  }
  return found;
}

// Which cases they are, and what they share.
void add_list(Lines& lines, const char* label, const Records& these, const BaselineReport& baseline) {
  if (these.empty()) return;
  std::vector<int64_t> indices;
  std::vector<Params> theirs;
  std::vector<Params> others;
  auto next = these.begin();
  for (const BaselineRecord& stored : baseline.cases) {
    const bool is_one = next != these.end() && *next == &stored;
    if (is_one) indices.push_back((*next++)->record.index);
    if (is_one || stored.record.result.verdict.outcome != Outcome::skip)
      (is_one ? theirs : others).push_back(largest_values(stored.record.result.setting_values));
  }
  lines.emplace_back(label, case_list(indices));
  if (const std::string shared = shared_features(theirs, others); !shared.empty())
    lines.emplace_back("", "all have " + shared);
}

void add_bits(Lines& lines, const BaselineReport& baseline) {
  if (!baseline.other_device.empty()) {
    lines.emplace_back("bits", "not compared, since they were stored on " + baseline.other_device);
    return;
  }
  const Records changed = stored_cases_that(baseline, &BaselineRecord::changed);
  std::map<std::string, int64_t> cases_by_output;
  for (const BaselineRecord* stored : changed) {
    for (const baseline::OutputChange& change : stored->drift->changes) ++cases_by_output[change.output];
  }
  lines.emplace_back("bits", changed_bits_text(std::ssize(changed), cases_by_output));
  for (const BaselineRecord* stored :
       std::span(changed).first(std::min<size_t>(kShownChanges, changed.size()))) {
    lines.emplace_back("", fmt::format("case {}: {}", stored->record.index, stored->drift->changes[0].text));
    lines.emplace_back("", "  " + stored->record.result.summary);
  }
  add_list(lines, "changed", changed, baseline);
}

void add_error(Lines& lines, const Records& compared, const BaselineReport& baseline) {
  double before = 0;
  double after = 0;
  for (const BaselineRecord* stored : compared) {
    before = std::max(before, stored->drift->old_share);
    after = std::max(after, stored->record.result.verdict.share);
  }
  if (before > 0 || after > 0)
    lines.emplace_back("error", fmt::format("at most {:.3g} of the bound, and was {:.3g}", after, before));
  ErrorGate gate = error_gate(baseline.cases);
  std::vector<Growth>& growths = gate.growths;
  if (growths.empty()) return;
  Records grew;
  for (const Growth& growth : growths) {
    if (growth.grew()) grew.push_back(growth.stored);
  }
  std::ranges::stable_sort(growths, {}, &Growth::factor);
  lines.emplace_back(
      "",
      fmt::format("{} is {:.2f} times as large in the median case that changed, and {:.2f} times in case {}",
                  gate.subject, growths[growths.size() / 2].factor, growths.back().factor,
                  growths.back().stored->record.index));
  lines.emplace_back(
      "", fmt::format("it grew markedly in {}, and shrank as much in {}", count_of(std::ssize(grew), "case"),
                      std::ranges::count_if(growths, &Growth::shrank)));
  add_list(lines, "grew", grew, baseline);
}

}  // namespace

std::string baseline_title(const RunReport& report, const OperationReport& operation) {
  const BaselineReport& baseline = *operation.baseline;
  const int64_t compared =
      std::ranges::count_if(baseline.cases, [](const BaselineRecord& c) { return c.drift.has_value(); });
  const std::string file = report.options.baseline.string();
  if (!baseline.is_update)
    return fmt::format("{} against {}: {} compared", operation.op, file, count_of(compared, "case"));
  return fmt::format("{} for {}: {}{}{}", operation.op, file, count_of(std::ssize(baseline.cases), "case"),
                     compared == 0 ? "" : fmt::format(", of which it had {}", compared),
                     baseline.dropped == 0 ? ""
                                           : fmt::format("; it loses {}, whose outputs are not compared",
                                                         count_of(baseline.dropped, "other")));
}

Lines baseline_lines(const BaselineReport& baseline) {
  Lines lines;
  const Records compared =
      stored_cases_that(baseline, [](const BaselineRecord& c) { return c.drift.has_value(); });
  if (!compared.empty()) {
    add_bits(lines, baseline);
    add_error(lines, compared, baseline);
  }
  add_list(lines, "varies",
           stored_cases_that(baseline, [](const BaselineRecord& c) { return !c.repeatable; }), baseline);
  add_list(lines, "broken", stored_cases_that(baseline, &BaselineRecord::is_broken), baseline);
  add_list(lines, "known",
           stored_cases_that(baseline, [](const BaselineRecord& c) { return !c.record.known.empty(); }),
           baseline);
  const Records skipped = stored_cases_that(
      baseline, [](const BaselineRecord& c) { return c.record.result.verdict.outcome == Outcome::skip; });
  add_list(lines, "skipped", skipped, baseline);
  if (!skipped.empty())
    lines.emplace_back(
        "", fmt::format("case {}: {}", skipped[0]->record.index, skipped[0]->record.result.verdict.detail));
  const Records saved =
      stored_cases_that(baseline, [](const BaselineRecord& c) { return c.drift && !c.record.saved.empty(); });
  if (!saved.empty())
    lines.emplace_back("inputs", fmt::format("of case {}, to run an old and a new build on: {}",
                                             saved[0]->record.index, saved[0]->record.saved.string()));
  return lines;
}

std::string baseline_text(const RunReport& report, const OperationReport& operation) {
  if (!operation.baseline || operation.baseline->is_missing) return "";
  const BaselineReport& baseline = *operation.baseline;
  std::string text;
  const Records failed = stored_cases_that(baseline, &BaselineRecord::is_broken);
  if (operation.count(Outcome::fail) == operation.known()) {  // else the shrunk failures say more
    for (size_t i = 0; i < std::min<size_t>(kShownChanges, failed.size()); ++i)
      text += failure_text(report, operation.op, failed[i]->record);
  }
  text += printable(baseline_title(report, operation)) + "\n" + text_of(baseline_lines(baseline));
  const std::string failure = baseline.failure();
  if (failure.empty()) return text;
  const bool may_be_meant = failed.empty() && !baseline.is_update;
  return text + fmt::format("{}  {}: {}{}\n", may_be_meant ? "CHANGED" : "FAIL", operation.op, failure,
                            may_be_meant ? "; if you meant that, update the baseline" : "");
}

}  // namespace attncheck
