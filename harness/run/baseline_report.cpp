#include "harness/run/baseline_report.h"

#include <algorithm>

#include "core/error.h"
#include "harness/run/error_gate.h"

namespace attncheck {

std::string BaselineReport::failure() const {
  const auto count = [&](auto test) { return std::ranges::count_if(cases, test); };
  if (const int64_t failed = count(&BaselineRecord::is_broken); failed > 0)
    return fmt::format("{} of the baseline failed", count_of(failed, "case"));
  if (gate == Gate::error && is_update) return "";
  if (gate == Gate::error) {
    for (const BaselineRecord& stored : cases) {
      if (!stored.drift) continue;
      const auto gone = std::ranges::find_if(stored.drift->changes, &baseline::OutputChange::is_gone);
      if (gone != stored.drift->changes.end()) return gone->text;
    }
    return error_gate(cases).failure;
  }
  if (const int64_t varying = count([](const BaselineRecord& c) { return !c.repeatable; }); varying > 0) {
    return fmt::format(
        "{} gave other bits in a second call; a kernel that is not repeatable needs the gate 'error'",
        count_of(varying, "case"));
  }
  const int64_t changed = is_update ? 0 : count(&BaselineRecord::changed);
  return changed == 0 ? "" : fmt::format("the bits of {} changed", count_of(changed, "case"));
}

std::string BaselineReport::undecided() const {
  if (!failure().empty()) return "";
  if (is_missing) return "the baseline has none of its cases; update the baseline to store some";
  if (is_update) return cases.empty() ? "none of its cases could be stored in the baseline" : "";
  const int64_t skipped = std::ranges::count(
      cases, Outcome::skip, [](const BaselineRecord& c) { return c.record.result.verdict.outcome; });
  if (skipped == 0) return gate == Gate::error ? error_gate(cases).doubt : "";
  return fmt::format("{} of the baseline {} skipped; if the kernel now takes less, update the baseline",
                     count_of(skipped, "case"), skipped == 1 ? "was" : "were");
}

}  // namespace attncheck
