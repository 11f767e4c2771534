#include "harness/report/comparison.h"

#include <algorithm>
#include <map>

#include "core/error.h"
#include "core/json.h"
#include "harness/report/json.h"
#include "harness/report/text.h"

namespace attncheck {
namespace {

using Cases = std::vector<ComparedCase>;

template <class Test>
Cases those(Cases cases, Test test) {
  std::erase_if(cases, [&](const ComparedCase& c) { return !test(c); });
  return cases;
}

bool is_right(const Verdict& verdict) {
  return verdict.outcome == Outcome::pass || verdict.outcome == Outcome::weak;
}

std::string listed(std::string_view label, const Cases& cases) {
  std::vector<int64_t> indices;
  for (const ComparedCase& c : cases) indices.push_back(c.index);
  return cases.empty() ? "" : detail_line(label, case_list(indices));
}

std::string bits_text(const Cases& compared) {
  const Cases changed = those(compared, [](const ComparedCase& c) { return !c.changes.empty(); });
  std::map<std::string, int64_t> cases_by_output;
  for (const ComparedCase& c : changed) {
    for (const ChangedOutput& change : c.changes) ++cases_by_output[change.name];
  }
  std::string text = detail_line("bits", changed_bits_text(std::ssize(changed), cases_by_output));
  for (size_t i = 0; i < std::min<size_t>(kShownChanges, changed.size()); ++i) {
    const ChangedOutput& change = changed[i].changes[0];
    text += detail_line("", fmt::format("case {}: {}; {} of {}", changed[i].index, change.first,
                                        change.changed, count_of(change.elements, "element")));
  }
  return text;
}

std::string error_text(const Cases& compared) {
  double before = 0;
  double after = 0;
  int64_t rose = 0;
  int64_t fell = 0;
  for (const ComparedCase& c : compared) {
    before = std::max(before, c.before.verdict.share);
    after = std::max(after, c.after.verdict.share);
    rose += c.after.verdict.share > c.before.verdict.share ? 1 : 0;
    fell += c.after.verdict.share < c.before.verdict.share ? 1 : 0;
  }
  return detail_line(
      "error", fmt::format("at most {:.3g} of the bound, and was {:.3g}; it rose in {} and fell in {}", after,
                           before, count_of(rose, "case"), fell));
}

std::string time_text(const Cases& compared) {
  Seconds before{};
  Seconds after{};
  std::vector<double> ratios;
  for (const ComparedCase& c : compared) {
    before += c.before.time;
    after += c.after.time;
    ratios.push_back(c.after.time / std::max(c.before.time, Seconds(1e-9)));
  }
  std::sort(ratios.begin(), ratios.end());
  return detail_line("time",
                     fmt::format("{:.3f} ms, and was {:.3f} ms; the median case takes {:.2f} times as long",
                                 1e3 * after.count(), 1e3 * before.count(), ratios[ratios.size() / 2]));
}

Json json_of(const ComparedCase::Side& side) {
  return {{"outcome", name_of(side.verdict.outcome)},
          {"detail", side.verdict.detail},
          {"share", side.verdict.share},
          {"seconds", side.time.count()}};
}

Json json_of(const ComparedCase& c) {
  Json changes = Json::array();
  for (const auto& [name, changed, elements, first] : c.changes)
    changes.push_back({{"output", name}, {"changed", changed}, {"elements", elements}, {"first", first}});
  return {{"old", json_of(c.before)}, {"new", json_of(c.after)}, {"changes", c.compared ? changes : Json()}};
}

}  // namespace

std::string comparison_text(const std::string& old_backend, const ComparedOperation& operation) {
  const auto& [op, old_has_it, cases] = operation;
  if (!old_has_it) return fmt::format("{}: {} does not have it\n", op, printable(old_backend));
  const Cases compared = those(cases, [](const ComparedCase& c) { return c.compared; });
  std::string text = fmt::format("{} against {}: {} compared\n", op, printable(old_backend),
                                 count_of(std::ssize(compared), "case"));
  if (!compared.empty()) text += bits_text(compared) + error_text(compared) + time_text(compared);
  return text +
         listed("broken",
                those(cases,
                      [](const auto& c) { return is_right(c.before.verdict) && c.after.verdict.failed(); })) +
         listed("fixed",
                those(cases,
                      [](const auto& c) { return c.before.verdict.failed() && is_right(c.after.verdict); })) +
         listed("skipped", those(cases, [](const auto& c) {
                  return c.before.verdict.outcome == Outcome::skip ||
                         c.after.verdict.outcome == Outcome::skip;
                }));
}

std::string to_json(const RunReport& report, const std::string& old_backend,
                    const std::vector<ComparedOperation>& operations) {
  Json json = Json::parse(to_json(report));
  json["old_backend"] = old_backend;
  for (size_t op = 0; op < std::min(operations.size(), report.operations.size()); ++op) {
    const Cases& cases = operations[op].cases;
    for (Json& own : json["operations"][op]["cases"]) {  // an incomplete run may not have compared them all
      const int64_t index = own["index"];
      const auto found = std::ranges::lower_bound(cases, index, {}, &ComparedCase::index);
      if (found != cases.end() && found->index == index) own["comparison"] = json_of(*found);
    }
  }
  return to_text(json, 1) + "\n";
}

}  // namespace attncheck
