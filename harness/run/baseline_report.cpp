#include "harness/run/baseline_report.h"

#include <algorithm>

#include "core/error.h"
#include "harness/run/error_gate.h"

namespace attncheck {
double Drift::growth() const { return old_error > 0 && error.size > 0 ? error.size / old_error : 1; }

bool BaselineRecord::grew() const { return drift && drift->growth() > kLeastGrowth; }

bool BaselineRecord::shrank() const { return drift && drift->growth() < 1 / kLeastGrowth; }

std::string BaselineReport::failure() const {
  const auto count = [&](auto test) { return std::ranges::count_if(cases, test); };
  if (const int64_t failed = count([](const BaselineRecord& c) { return c.record.result.verdict.failed(); });
      failed > 0)
    return fmt::format("{} of the baseline failed", count_of(failed, "case"));
  if (gate == Gate::error) return is_update ? "" : growth_failure(cases);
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
  if (skipped == 0) return "";
  return fmt::format("{} of the baseline {} skipped; if the kernel now takes less, update the baseline",
                     count_of(skipped, "case"), skipped == 1 ? "was" : "were");
}

}  // namespace attncheck
