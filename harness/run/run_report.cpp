#include "harness/run/run_report.h"

#include <algorithm>

#include "core/error.h"
#include "core/number_text.h"
#include "harness/run/shared_features.h"

namespace attncheck {

void read_shard(std::string_view text, std::string_view what, RunOptions& options) {
  const size_t slash = text.find('/');
  if (slash == std::string::npos) reject("{} is '{}', but must be I/N, such as 0/4", what, text);
  options.shards = number_from<int64_t>(text.substr(slash + 1), fmt::format("N in {} I/N", what), 1, 1 << 20);
  options.shard =
      number_from<int64_t>(text.substr(0, slash), fmt::format("I in {} I/N", what), 0, options.shards - 1);
}

int64_t OperationReport::count(Outcome outcome) const {
  return std::count_if(cases.begin(), cases.end(),
                       [&](const CaseRecord& record) { return record.result.verdict.outcome == outcome; });
}

int64_t OperationReport::known() const {
  return std::ranges::count_if(cases, [](const CaseRecord& record) { return !record.known.empty(); });
}

std::map<std::string, int64_t> OperationReport::coverage() const {
  std::map<std::string, int64_t> passes;
  for (const std::string& feature : features) passes[feature] = 0;
  for (const CaseRecord& record : cases) {
    if (record.result.verdict.outcome != Outcome::pass || record.result.is_empty) continue;
    for (const std::string& feature : record.result.features) ++passes[feature];
  }
  return passes;
}

CombinationCounts OperationReport::combinations() const {
  std::vector<LevelSet> passed;
  std::vector<LevelSet> others;
  std::vector<Shortfall> shortfalls;
  for (const CaseRecord& record : cases) {
    if (record.result.is_empty) continue;
    (record.result.verdict.outcome == Outcome::pass ? passed : others).push_back(record.levels);
    if (record.drawn_levels.any())
      shortfalls.push_back({record.drawn_levels, record.drawn_levels & ~record.levels});
  }
  return possible.count(passed, others, shortfalls);
}

std::string OperationReport::shared() const {
  if (count(Outcome::fail) == known()) return "";
  std::vector<Params> failing;
  std::vector<Params> passing;
  for (const CaseRecord& record : cases) {
    const Outcome outcome = record.result.verdict.outcome;
    const SettingValues& values = record.result.setting_values;
    if (record.is_new_failure()) failing.push_back(largest_values(values));
    if (outcome == Outcome::pass && !record.result.is_empty && !values.empty())
      passing.push_back(largest_values(values));
  }
  return shared_features(failing, passing);
}

bool OperationReport::failed() const {
  return count(Outcome::fail) > known() || (baseline && !baseline->failure().empty());
}

std::string OperationReport::undecided() const {
  if (failed()) return "";
  if (cases.empty()) return "no case was run";
  const auto cut_short = std::ranges::count_if(
      cases, [](const CaseRecord& record) { return record.result.verdict.cannot_emulate; });
  if (cut_short > 0) return fmt::format("the emulator could not run {}", count_of(cut_short, "case"));
  const auto not_empty = [&](Outcome outcome) {
    return std::ranges::count_if(cases, [&](const CaseRecord& record) {
      return record.result.verdict.outcome == outcome && !record.result.is_empty;
    });
  };
  const int64_t decided = not_empty(Outcome::pass) + known();
  if (2 * unlaunched > decided)
    return fmt::format("{} of {} launched no kernel on the emulated GPU", unlaunched,
                       count_of(decided, "case"));
  const std::string why = why_undecided(decided, count(Outcome::weak), not_empty(Outcome::skip));
  return why.empty() && baseline ? baseline->undecided() : why;
}

int64_t RunReport::count(Outcome outcome) const {
  int64_t total = 0;
  for (const OperationReport& operation : operations) total += operation.count(outcome);
  return total;
}

int64_t RunReport::known() const {
  int64_t total = 0;
  for (const OperationReport& operation : operations) total += operation.known();
  return total;
}

RunResult RunReport::result() const {
  if (std::ranges::any_of(operations, &OperationReport::failed)) return RunResult::fail;
  const bool is_decided = std::ranges::all_of(
      operations, [](const OperationReport& operation) { return operation.undecided().empty(); });
  return is_decided && incomplete.empty() ? RunResult::pass : RunResult::undecided;
}

std::string why_undecided(int64_t decided, int64_t weak, int64_t skipped) {
  if (decided > 0 && weak + skipped <= decided) return "";
  if (weak + skipped == 0) return "no case had anything to compute";
  return fmt::format("only {} of {} could decide anything: {} weak, {} skipped", decided,
                     count_of(decided + weak + skipped, "case"), weak, skipped);
}

}  // namespace attncheck
