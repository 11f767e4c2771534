#include "harness/generate/levels.h"

#include <algorithm>
#include <bit>

#include "core/error.h"

namespace attncheck {
namespace {

// A contract that lists a size's values is likely to list what its kernel is compiled for, so each is a
// class.
constexpr size_t kMostListedClasses = 8;

// For a size whose row declares none: nothing, one, and up to a warp, a block and more.
const std::vector<int64_t> kUsualStarts{1, 2, 33, 1025};

using Test = std::pair<std::string, std::function<bool(const Value&)>>;

Test equal_to(const std::string& name, const Value& wanted) {
  return {name + "=" + to_string(wanted), [wanted](const Value& value) { return value == wanted; }};
}

// From `least` up, named 1, 2..16 and 17+.
void add_ranges(std::vector<Test>& tests, const std::string& name, int64_t least,
                const std::vector<int64_t>& starts) {
  const auto add = [&](int64_t first, int64_t last) {
    const std::string end = last == INT64_MAX ? "+" : last > first ? fmt::format("..{}", last) : "";
    tests.emplace_back(fmt::format("{}={}{}", name, first, end), [first, last](const Value& value) {
      return std::get<int64_t>(value) >= first && std::get<int64_t>(value) <= last;
    });
  };
  for (const int64_t start : starts) {
    if (start > least) add(std::exchange(least, start), start - 1);
  }
  add(least, INT64_MAX);
}

std::vector<Test> tile_tests(const std::string& name, int64_t tile) {
  const auto fills = [tile](bool wanted) {
    return [tile, wanted](const Value& value) {
      const int64_t size = std::get<int64_t>(value);
      return size > 0 && (size % tile == 0) == wanted;
    };
  };
  return {{fmt::format("{}%{}=0", name, tile), fills(true)},
          {fmt::format("{}%{}>0", name, tile), fills(false)}};
}

bool has_listed_classes(const Setting& setting, const AllowedSettings& allowed) {
  const size_t listed = allowed.listed(setting.name).size();
  return setting.kind == Setting::Kind::integer && listed > 0 && listed <= kMostListedClasses;
}

// Of the values other than "off".
void add_tests(std::vector<Test>& tests, const Setting& setting, const AllowedSettings& allowed) {
  const std::string& name = setting.name;
  const std::vector<int64_t>& starts = setting.classes.starts;
  if (setting.kind == Setting::Kind::choice) {
    for (const std::string& choice : setting.choices) {
      if (setting.off != Value(choice) && allowed.allows(name, choice))
        tests.push_back(equal_to(name, choice));
    }
  } else if (has_listed_classes(setting, allowed)) {
    for (const Value& value : allowed.listed(name)) tests.push_back(equal_to(name, value));
  } else if (setting.kind == Setting::Kind::integer && (!setting.off || !starts.empty())) {
    const int64_t least = setting.least + (setting.off == Value(setting.least) ? 1 : 0);
    add_ranges(tests, name, least, starts.empty() ? kUsualStarts : starts);
  } else if (setting.kind == Setting::Kind::real && starts.size() == 1 && allowed.listed(name).size() != 1) {
    for (const bool is_below : {true, false}) {
      tests.emplace_back(
          fmt::format("{}{}{}", name, is_below ? "<" : ">=", starts[0]),
          [off = setting.off, edge = static_cast<double>(starts[0]), is_below](const Value& value) {
            return off != value && (as_real(value) < edge) == is_below;
          });
    }
  } else {
    tests.emplace_back(name, [off = setting.off](const Value& value) { return off != value; });
  }
}

const std::vector<Value>& values_of(const std::string& name, const Choices& choices) {
  static const std::vector<Value> none;
  const auto found = choices.find(name);
  return found == choices.end() ? none : found->second.values;
}

// A request without keys does nothing with its queries, however many they are, and the other way round. So it
// counts only for its 0.
std::vector<Value> values_at_work(const std::string& name, const Choices& choices) {
  const std::vector<Value>& own = values_of(name, choices);
  if (name != "lq" && name != "lk") return own;
  const std::vector<Value>& other = values_of(name == "lq" ? "lk" : "lq", choices);
  if (other.size() != own.size()) return own;
  const Value zero = int64_t{0};
  std::vector<Value> kept;
  for (size_t i = 0; i < own.size(); ++i) {
    if (own[i] == zero || other[i] != zero) kept.push_back(own[i]);
  }
  return kept;
}

int64_t multiplier_of(const Levels::Factor& factor, const Choices& choices) {
  if (factor.times.empty()) return 1;
  const std::vector<Value>& values = values_of(factor.times, choices);
  return values.empty() ? 1 : std::get<int64_t>(values[0]);
}

Value multiplied(const Value& value, int64_t multiplier) {
  return multiplier == 1 ? value : Value(std::get<int64_t>(value) * multiplier);
}

}  // namespace

std::vector<size_t> members_of(const LevelSet& set) {
  std::vector<size_t> members;
  members.reserve(set.count());
  for (size_t first = 0; first < set.size(); first += 64) {
    for (uint64_t word = (set >> first & LevelSet(UINT64_MAX)).to_ullong(); word != 0; word &= word - 1)
      members.push_back(first + std::countr_zero(word));
  }
  return members;
}

Levels::Levels(const AllowedSettings& allowed) {
  for (const Setting& setting : allowed.all()) add_setting(setting, allowed);
}

void Levels::add_setting(const Setting& setting, const AllowedSettings& allowed) {
  const std::string& name = setting.name;
  if (!allowed.allows_on(name)) return;
  const bool is_feature = setting.off && allowed.allows(name, *setting.off);
  const bool is_size = setting.kind == Setting::Kind::integer && !setting.off;
  Tests tests;
  if (is_feature) tests.emplace_back(name + "=off", equal_to(name, *setting.off).second);
  add_tests(tests, setting, allowed);
  add_factor({name, "", is_feature ? setting.off : std::nullopt, is_size}, tests);
  if (has_listed_classes(setting, allowed)) return;

  const SizeClasses& classes = setting.classes;
  if (classes.tile > 0) add_factor({name, "", {}, is_size}, tile_tests(name, classes.tile));
  if (!classes.times.empty() && allowed.has(classes.times)) {
    Tests products;
    add_ranges(products, name + "*" + classes.times, 1, classes.product_starts);
    add_factor({name, classes.times, {}, is_size}, products);
  }
}

void Levels::add_factor(Factor factor, const Tests& tests) {
  if (tests.size() < 2) return;
  if (size() + tests.size() > kMostLevels)
    throw std::logic_error("the settings have too many values to combine");
  factor.first = size();
  for (const auto& [name, holds] : tests) {
    factor.levels.set(size());
    features_on_[size()] = factor.off && size() > factor.first;
    levels_.push_back({name, factors_.size(), holds});
  }
  factors_.push_back(std::move(factor));
}

LevelSet Levels::of(const Choices& choices) const {
  LevelSet set;
  for (const Factor& factor : factors_) {
    const std::vector<Value> values = values_at_work(factor.setting, choices);
    if (values.empty() && factor.off) set.set(factor.first);
    const int64_t multiplier = multiplier_of(factor, choices);
    for (size_t level = factor.first; level < size() && factor.levels[level]; ++level) {
      const auto holds = [&](const Value& value) {
        return levels_[level].holds(multiplied(value, multiplier));
      };
      if (std::ranges::any_of(values, holds)) set.set(level);
    }
  }
  return set;
}

LevelSet Levels::of(const SettingValues& values) const {
  Choices choices;
  for (const auto& [name, value] : values) choices[name].values.push_back(value);
  return of(choices);
}

bool Levels::is_open(size_t level, const Choices& choices) const {
  const auto found = choices.find(factor_of(level).setting);
  return found != choices.end() && found->second.is_open;
}

Wish Levels::wish_for(size_t level, const Choices& choices, KeyedRandom random) const {
  const Factor& factor = factor_of(level);
  const auto found = choices.find(factor.setting);
  const int64_t turns = found == choices.end() ? 0 : std::ssize(found->second.drawn);
  return {factor.setting, turns > 1 ? random("turn").below(turns) : 0, random("salt").bits(),
          [holds = levels_[level].holds, multiplier = multiplier_of(factor, choices)](const Value& value) {
            return holds(multiplied(value, multiplier));
          }};
}

}  // namespace attncheck
