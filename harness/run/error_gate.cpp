#include "harness/run/error_gate.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "core/error.h"
#include "harness/run/shared_features.h"

namespace attncheck {
namespace {

using Growths = std::vector<Growth>;

constexpr double kMostChance = 1e-4;
constexpr double kMostChanceToDoubt = 0.02;
constexpr double kLargeGrowth = 1.5;  // which another size of tile gives only in a rare, tiny case

// Of a kernel whose error is as it was, a case is as likely to shrink by a factor as to grow by it.
double sign_test(int64_t grew, int64_t shrank) {
  double log_term = -static_cast<double>(grew + shrank) * std::log(2.0);
  double chance = 0;
  for (int64_t k = 0; k <= shrank; ++k) {
    chance += std::exp(log_term);
    log_term += std::log(static_cast<double>(grew + shrank - k) / static_cast<double>(k + 1));
  }
  return chance;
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
bool is_typical_of_a_kind(const Growths& growths) {
  Tally all;
  std::map<std::string, std::map<Value, Tally>> by_setting;
  for (const Growth& growth : growths) {
    const Tally one{1, growth.grew() ? 1 : 0};
    all.add(one);
    for (const auto& [name, value] : largest_values(growth.stored->record.result.setting_values))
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
bool grew_beyond_luck(const Growth& growth) {
  const double luck = 8 / std::sqrt(growth.error.elements) + 1 / std::sqrt(growth.error.rows);
  return growth.factor > 2 * std::exp(luck);
}

ErrorGate gate_by(baseline::Measure measure, const std::vector<BaselineRecord>& cases) {
  const auto i = static_cast<size_t>(measure);
  ErrorGate gate{std::array{"the error", "the error of the longest request", "the error of the LSE"}[i]};
  for (const BaselineRecord& stored : cases) {
    if (!stored.drift || stored.drift->old_errors[i] == 0 || stored.drift->errors[i].rows == 0) continue;
    const baseline::RowError& error = stored.drift->errors[i];
    gate.growths.push_back({&stored, error.size / stored.drift->old_errors[i], error});
  }
  const Growths& growths = gate.growths;
  const int64_t grew = std::ranges::count_if(growths, &Growth::grew);
  const int64_t shrank = std::ranges::count_if(growths, &Growth::shrank);
  const std::string counts =
      fmt::format("{} grew in {} and shrank in {}", gate.subject, count_of(grew, "case"), shrank);
  const double chance = sign_test(grew, shrank);
  const double chance_of_large =
      sign_test(std::ranges::count_if(growths, [](const Growth& g) { return g.factor > kLargeGrowth; }),
                std::ranges::count_if(growths, [](const Growth& g) { return g.factor < 1 / kLargeGrowth; }));
  if (chance_of_large < kMostChance || (chance < kMostChance && is_typical_of_a_kind(growths))) {
    gate.failure = counts + ", which is beyond chance";
  } else if (const auto worst = std::ranges::find_if(growths, grew_beyond_luck); worst != growths.end()) {
    gate.failure = fmt::format("{} in case {} is {:.3g} times what it was", gate.subject,
                               worst->stored->record.index, worst->factor);
  } else if (chance < kMostChanceToDoubt && 3 * grew >= 2 * std::ssize(growths)) {
    gate.doubt = counts + ", which are too few to rule out chance; store a baseline with more such cases";
  }
  return gate;
}

}  // namespace

ErrorGate error_gate(const std::vector<BaselineRecord>& cases) {
  std::vector<ErrorGate> gates;
  for (const baseline::Measure measure : baseline::kMeasures) gates.push_back(gate_by(measure, cases));
  return std::ranges::max(
      gates, {}, [](const ErrorGate& gate) { return std::pair(!gate.failure.empty(), !gate.doubt.empty()); });
}

}  // namespace attncheck
