// docs/internals/baselines.md gives the reasons for the error gate's constants.
#include "harness/run/baseline_report.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace attncheck {
namespace {

constexpr double kLeastGrowth = 1.1;
constexpr double kMostChance = 1e-4;

// The chance of at least `heads` in `heads + tails` tosses of a fair coin.
double sign_test(int64_t heads, int64_t tails) {
  const int64_t tosses = heads + tails;
  double log_term = -static_cast<double>(tosses) * std::log(2.0);
  double chance = 0;
  for (int64_t k = 0; k <= tails; ++k) {
    chance += std::exp(log_term);
    log_term += std::log(static_cast<double>(tosses - k) / static_cast<double>(k + 1));
  }
  return chance;
}

// So much that it needs no other case to agree. Few rows and few elements leave more to luck.
bool grew_beyond_luck(const BaselineRecord& stored) {
  if (!stored.grew()) return false;
  const baseline::RowError& error = stored.drift->error;
  const double luck = 8 / std::sqrt(error.elements) + 1 / std::sqrt(error.rows);
  return stored.drift->growth() > 2 * std::exp(luck);
}

std::string growth_failure(const std::vector<BaselineRecord>& cases) {
  const int64_t grew = std::ranges::count_if(cases, &BaselineRecord::grew);
  const int64_t shrank = std::ranges::count_if(cases, &BaselineRecord::shrank);
  if (sign_test(grew, shrank) < kMostChance)
    return fmt::format("the error grew in {} and shrank in {}, which is beyond chance",
                       count_of(grew, "case"), shrank);
  const auto worst = std::ranges::find_if(cases, grew_beyond_luck);
  if (worst == cases.end()) return "";
  return fmt::format("the error of case {} is {:.3g} times what it was", worst->record.index,
                     worst->drift->growth());
}

}  // namespace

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
