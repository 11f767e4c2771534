#include "harness/diagnose/passing_neighbours.h"

#include <algorithm>
#include <map>

#include "core/error.h"

namespace attncheck {
namespace {

constexpr size_t kMostChanges = 5;

// A setting such as `lk` has a value for each request.
using ValuesByName = std::map<std::string, std::vector<Value>>;

// These follow from others, or say nothing new.
const Names kDerived{"empty_rows",  "many_tiles",        "long_context",    "lq_above_lk", "long_rows",
                     "large_vocab", "unequal_head_dims", "other_out_dtype", "calls"};

ValuesByName settings_of(const SettingValues& setting_values) {
  ValuesByName settings;
  for (const auto& [name, value] : setting_values) {
    if (!contains(kDerived, name)) settings[name].push_back(value);
  }
  return settings;
}

std::string change_text(const Setting& setting, const std::vector<Value>& before,
                        const std::vector<Value>& after) {
  const auto changed = std::ranges::mismatch(before, after).in2;
  const std::string& name = setting.name;
  if (*changed == Value(false) || *changed == Value("none") || *changed == setting.off)
    return "without " + name;
  if (*changed == Value(true)) return "with " + name;
  const bool is_one_of_many = after.size() > 1 && as_integer(*changed);
  return fmt::format("with {} {}{}", name, to_string(*changed),
                     is_one_of_many ? fmt::format(" at index {}", changed - after.begin()) : "");
}

}  // namespace

bool is_derived_setting(const std::string& name) { return contains(kDerived, name); }

// Shrinking tries a size's values in ascending order, so the last to pass is the nearest.
std::vector<PassingChange> passing_neighbours(const AllowedSettings& settings, const SettingValues& failing,
                                              const std::vector<SettingValues>& passing) {
  const ValuesByName before = settings_of(failing);
  std::vector<PassingChange> changes;
  for (const SettingValues& setting_values : passing) {
    const ValuesByName after = settings_of(setting_values);
    Names names;
    Names texts;
    for (const auto& [name, values] : after) {
      if (!before.contains(name) || before.at(name) == values || before.at(name).size() != values.size())
        continue;
      names.push_back(name);
      texts.push_back(change_text(settings.setting(name), before.at(name), values));
    }
    if (names.empty() || names.size() > 2) continue;
    std::erase_if(changes, [&](const auto& change) { return change.settings == names; });
    changes.push_back({names, join(texts, " and "), texts == Names{"without " + names[0]}});
  }
  const auto is_double = [](const auto& change) { return change.settings.size() == 2; };
  if (!std::ranges::all_of(changes, is_double)) std::erase_if(changes, is_double);
  changes.resize(std::min(changes.size(), kMostChanges));
  return changes;
}

}  // namespace attncheck
