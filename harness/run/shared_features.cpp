#include "harness/run/shared_features.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <set>

#include "core/error.h"

namespace attncheck {
namespace {

// An operation has about 50 settings, and each is tried in up to three ways.
constexpr double kMostChance = 1e-4;
constexpr size_t kMostLimits = 3;

struct Limit {
  std::string setting;
  std::string text;
  std::function<bool(const Value&)> allows;
  int64_t fitted = 0;  // how many of the cases it took to choose the limit

  bool holds_for(const Params& values) const {
    const auto value = values.find(setting);
    return value != values.end() && allows(value->second);
  }
};

Limit one_of(const std::string& setting, const std::set<Value>& values) {
  Names each;
  for (const Value& value : values) each.push_back(to_string(value));
  const bool* flag = std::get_if<bool>(&*values.begin());
  const std::string text =
      flag == nullptr ? setting + " " + join(each, " or ") : setting + (*flag ? "" : " off");
  return {setting, text, [values](const Value& value) { return values.contains(value); }, std::ssize(values)};
}

// The narrowest limits that all of the cases meet.
std::vector<Limit> limits_met_by(const std::vector<Params>& cases) {
  constexpr size_t kMostListed = 3;
  std::vector<Limit> limits;
  for (const auto& entry : cases.front()) {
    const std::string& setting = entry.first;
    if (!std::ranges::all_of(cases, [&](const Params& values) { return values.contains(setting); })) continue;
    std::set<Value> seen;
    for (const Params& values : cases) seen.insert(values.at(setting));
    if (seen.size() <= kMostListed) limits.push_back(one_of(setting, seen));
    if (seen.size() == 1 || !as_real(entry.second)) continue;
    const Value least = *seen.begin();
    const Value most = *seen.rbegin();
    limits.push_back({setting, fmt::format("{} of at least {}", setting, to_string(least)),
                      [least](const Value& value) { return value >= least; }, 1});
    limits.push_back({setting, fmt::format("{} of at most {}", setting, to_string(most)),
                      [most](const Value& value) { return value <= most; }, 1});
  }
  return limits;
}

// The logarithm of the chance that so many cases, picked at random, all meet the limit.
double log_chance(const Limit& limit, int64_t these, const std::vector<Params>& others) {
  const int64_t meeting = std::ranges::count_if(others, [&](const Params& c) { return limit.holds_for(c); });
  double sum = 0;
  for (int64_t i = limit.fitted; i < these; ++i)
    sum +=
        std::log(static_cast<double>(these + meeting - i) / static_cast<double>(these + others.size() - i));
  return sum;
}

}  // namespace

Params largest_values(const SettingValues& setting_values) {
  Params largest;
  for (const auto& [name, value] : setting_values) {
    Value& held = largest.emplace(name, value).first->second;
    held = std::max(held, value);
  }
  return largest;
}

std::string shared_features(const std::vector<Params>& these, std::vector<Params> others) {
  if (these.empty()) return "";
  const size_t all_others = others.size();
  const std::vector<Limit> limits = limits_met_by(these);
  Names chosen;
  while (chosen.size() < kMostLimits) {
    const Limit* best = nullptr;
    double least = std::log(kMostChance);
    for (const Limit& limit : limits) {
      const double chance = log_chance(limit, std::ssize(these), others);
      if (chance >= least) continue;
      least = chance;
      best = &limit;
    }
    if (best == nullptr) break;
    chosen.push_back(best->text);
    std::erase_if(others, [&](const Params& values) { return !best->holds_for(values); });
  }
  if (chosen.empty()) return "";
  return fmt::format("{}; that is true of {} of the {}", join(chosen, ", and "),
                     others.empty() ? "none" : std::to_string(others.size()),
                     count_of(all_others, "other case"));
}

}  // namespace attncheck
