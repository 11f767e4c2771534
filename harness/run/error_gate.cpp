#include "harness/run/error_gate.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "core/error.h"
#include "harness/run/shared_features.h"

namespace attncheck {
namespace {

using StoredCases = std::vector<BaselineRecord>;

constexpr double kMostChance = 1e-4;
constexpr double kLargeGrowth = 1.5;  // which another size of tile gives only in a rare, tiny case

// Of a kernel whose error is as it was, a case is as likely to shrink by a factor as to grow by it.
bool is_beyond_chance(const StoredCases& cases, double factor) {
  int64_t grew = 0;
  int64_t shrank = 0;
  for (const BaselineRecord& stored : cases) {
    grew += stored.drift && stored.drift->growth() > factor ? 1 : 0;
    shrank += stored.drift && stored.drift->growth() < 1 / factor ? 1 : 0;
  }
  double log_term = -static_cast<double>(grew + shrank) * std::log(2.0);
  double chance = 0;
  for (int64_t k = 0; k <= shrank; ++k) {
    chance += std::exp(log_term);
    log_term += std::log(static_cast<double>(grew + shrank - k) / static_cast<double>(k + 1));
  }
  return chance < kMostChance;
}

struct Tally {
  int64_t changed = 0;
  int64_t grew = 0;

  void add(const Tally& other) {
    changed += other.changed;
    grew += other.grew;
  }
};

// Whether most of the cases that grew are of one kind, in which two of three changed cases grew. A kind is
// one value of a setting, or all from or up to a value. Otherwise they are only the tail of a small shift.
bool is_typical_of_a_kind(const StoredCases& cases) {
  Tally all;
  std::map<std::string, std::map<Value, Tally>> by_setting;
  for (const BaselineRecord& stored : cases) {
    if (!stored.drift || stored.drift->error.rows == 0) continue;
    const Tally one{1, stored.grew() ? 1 : 0};
    all.add(one);
    for (const auto& [name, value] : largest_values(stored.record.result.setting_values))
      by_setting[name][value].add(one);
  }
  const auto is_typical = [&](const Tally& kind) {
    return 2 * kind.grew > all.grew && 3 * kind.grew >= 2 * kind.changed;
  };
  for (const auto& setting : by_setting) {
    Tally below;
    for (const auto& entry : setting.second) {
      if (is_typical({all.changed - below.changed, all.grew - below.grew})) return true;
      below.add(entry.second);
      if (is_typical(below) || is_typical(entry.second)) return true;
    }
  }
  return false;
}

// So much that it needs no other case to agree. Few rows and few elements leave more to luck.
bool grew_beyond_luck(const BaselineRecord& stored) {
  if (!stored.grew()) return false;
  const baseline::RowError& error = stored.drift->error;
  const double luck = 8 / std::sqrt(error.elements) + 1 / std::sqrt(error.rows);
  return stored.drift->growth() > 2 * std::exp(luck);
}

}  // namespace

std::string growth_failure(const StoredCases& cases) {
  if (is_beyond_chance(cases, kLargeGrowth) ||
      (is_beyond_chance(cases, kLeastGrowth) && is_typical_of_a_kind(cases))) {
    return fmt::format("the error grew in {} and shrank in {}, which is beyond chance",
                       count_of(std::ranges::count_if(cases, &BaselineRecord::grew), "case"),
                       std::ranges::count_if(cases, &BaselineRecord::shrank));
  }
  const auto worst = std::ranges::find_if(cases, grew_beyond_luck);
  if (worst == cases.end()) return "";
  return fmt::format("the error of case {} is {:.3g} times what it was", worst->record.index,
                     worst->drift->growth());
}

}  // namespace attncheck
