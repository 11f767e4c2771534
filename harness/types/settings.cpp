#include "harness/types/settings.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/json.h"
#include "core/spellings.h"
#include "harness/types/typed_json.h"

namespace attncheck {
namespace {

// Coverage counts each number in a pinned list that is no longer than this.
constexpr size_t kMostCountedValues = 16;

Value checked_value(const Setting& setting, const Json& given) {
  const bool is_number = setting.kind == Setting::Kind::integer || setting.kind == Setting::Kind::real;
  const Json json = is_number ? as_typed_number(given) : given;
  const Json flag = is_number && json.is_number() ? json : as_typed_flag(json);
  if (setting.kind == Setting::Kind::flag || (setting.off && flag.is_boolean())) {
    return json_flag(flag, setting.name) ? Value(true) : setting.off.value_or(false);
  }
  if (setting.off && is_word(json, "none")) return *setting.off;
  if (setting.kind == Setting::Kind::integer)
    return json_integer(json, setting.name, setting.least, setting.most);
  if (setting.kind == Setting::Kind::real) {
    return json_real(json, setting.name, static_cast<double>(setting.least),
                     static_cast<double>(setting.most));
  }
  return known_spelling(setting.name, json_text(json, setting.name), setting.choices);
}

bool holds(const std::vector<Value>& values, const Value& value) {
  return std::find(values.begin(), values.end(), value) != values.end();
}

// Each once. `json` is a value, a list of values, or text with commas between them.
std::vector<Value> checked_values(const Setting& setting, const Json& json) {
  std::vector<Value> values;
  for (const Json& item : as_typed_list(json)) {
    const Value value = checked_value(setting, item);
    if (!holds(values, value)) values.push_back(value);
  }
  if (values.empty()) reject("{} allows no value", setting.name);
  return values;
}

// The numbers that --set lists for a setting, if there are several.
std::vector<Value> counted_numbers(const AllowedSettings& allowed, const Setting& setting) {
  if (setting.kind == Setting::Kind::choice || !allowed.is_pinned(setting.name)) return {};
  std::vector<Value> values = allowed.listed(setting.name);
  if (values.size() < 2 || values.size() > kMostCountedValues) values.clear();
  return values;
}

std::string feature_name(const Setting& setting, const Value& value) {
  if (setting.off == value) return "";
  if (setting.kind == Setting::Kind::choice) return setting.name + "=" + to_string(value);
  return setting.off ? setting.name : "";
}

}  // namespace

Setting Setting::opt_in(Setting setting, const Value& usual) {
  setting.only = usual;
  return setting;
}

Setting Setting::flag(const char* name) { return {name, Kind::flag, {}, 0, 0, Value(false)}; }

Setting Setting::choice(const char* name, const Names& choices, const std::optional<Value>& off) {
  return {name, Kind::choice, choices, 0, 0, off};
}

Setting Setting::integer(const char* name, int64_t least, int64_t most, std::optional<int64_t> off) {
  return {name, Kind::integer, {}, least, most, off};
}

Setting Setting::real(const char* name, int64_t least, int64_t most, std::optional<double> off) {
  return {name, Kind::real, {}, least, most, off};
}

void Setting::expect_choice(const std::string& choice) const {
  if (!contains(choices, choice))
    throw std::logic_error(fmt::format("the setting {} has no choice '{}'", name, choice));
}

AllowedSettings::AllowedSettings(Settings settings) : settings_(std::move(settings)) {
  for (const Setting& setting : settings_) {
    if (setting.only) limits_[setting.name].values = {*setting.only};
  }
}

bool AllowedSettings::has(std::string_view name) const {
  return std::any_of(settings_.begin(), settings_.end(),
                     [&](const Setting& setting) { return setting.name == name; });
}

void AllowedSettings::expect_setting(std::string_view name) const {
  if (!has(name)) throw std::logic_error(fmt::format("the operation has no setting '{}'", name));
}

const Setting& AllowedSettings::setting(std::string_view name) const {
  const auto found = std::ranges::find(settings_, name, &Setting::name);
  if (found != settings_.end()) return *found;
  Names names;
  for (const Setting& setting : settings_) names.push_back(setting.name);
  expect_known("setting", name, names);
  throw std::logic_error("unreachable");
}

const AllowedSettings::Limit* AllowedSettings::limit_of(std::string_view name) const {
  const auto found = limits_.find(name);
  if (found != limits_.end()) return &found->second;
  expect_setting(name);
  return nullptr;
}

void AllowedSettings::withhold(const std::string& name, const Value& value, const std::string& promise) {
  expect_setting(name);
  withheld_[name] = {value, promise};
}

bool AllowedSettings::is_withheld(std::string_view name, const Value& value) const {
  const auto found = withheld_.find(name);
  return found != withheld_.end() && found->second.value == value;
}

void AllowedSettings::expect_promised(const std::string& name, const Value& value) const {
  if (!is_withheld(name, value)) return;
  reject(R"({}={} needs "promises": {{"{}": true}} in the contract)", name, to_string(value),
         withheld_.at(name).promise);
}

void AllowedSettings::restrict(const std::string& name, const Json& limit_json) {
  const Setting& target = setting(name);
  Limit limit;
  limits_.erase(name);
  if (is_word(limit_json, "any")) return;
  if (limit_json.is_object() && target.kind == Setting::Kind::integer) {
    expect_fields(limit_json, name, {"min", "max", "multiple_of"});
    const auto part = [&](const char* key, int64_t otherwise, int64_t least) {
      return json_integer(as_typed_number(limit_json.value(key, Json(otherwise))), name + "." + key, least,
                          target.most);
    };
    limit.least = part("min", target.least, target.least);
    limit.most = part("max", target.most, limit.least);
    limit.step = part("multiple_of", 1, 1);
    if (round_up(limit.least, limit.step) > limit.most) reject("{} allows no value", name);
  } else {
    limit.values = checked_values(target, limit_json);
    if (limit.values.size() == 1) expect_promised(name, limit.values.front());
  }
  limits_[name] = limit;
}

std::string_view AllowedSettings::opt_in_hint(std::string_view name) const {
  const Setting& target = setting(name);
  const Limit* limit = limit_of(name);
  const bool is_usual = target.only && limit != nullptr && limit->values == std::vector{*target.only};
  return is_usual ? "; it is off unless 'supports' names it" : "";
}

void AllowedSettings::pin(const std::string& assignment) {
  const size_t equals = assignment.find('=');
  if (equals == std::string::npos) reject("expected NAME=VALUE");
  const Setting& target = setting(trimmed(std::string_view(assignment).substr(0, equals)));
  const std::vector<Value> values = checked_values(target, assignment.substr(equals + 1));
  const std::vector<Value> on_values = listed(target.name);
  Limit limit = limits_.contains(target.name) ? limits_[target.name] : Limit{};
  limit.values.clear();
  for (const Value& value : values) {
    expect_promised(target.name, value);
    const bool any_on = value == Value(true) && target.kind != Setting::Kind::flag;
    if (!(any_on ? allows_on(target.name) : allows(target.name, value))) {
      const std::string what = values.size() == 1 ? "that out" : "out " + to_string(value);
      if (!is_pinned(target.name))
        reject("the backend's contract rules {}{}", what, opt_in_hint(target.name));
      reject("an earlier --set rules {}; to cover several values, write {}=A,B", what, target.name);
    }
    for (const Value& each : any_on && !on_values.empty() ? on_values : std::vector<Value>{value}) {
      if (!holds(limit.values, each)) limit.values.push_back(each);
    }
  }
  limit.pinned = true;
  limits_[target.name] = limit;
}

bool AllowedSettings::allows(std::string_view name, const Value& value) const {
  if (is_withheld(name, value)) return false;
  const Limit* limit = limit_of(name);
  if (limit == nullptr) return true;
  if (!limit->values.empty()) {
    if (holds(limit->values, value)) return true;
    if (!holds(limit->values, true) || setting(name).off == value) return false;
  }
  const auto* integer = std::get_if<int64_t>(&value);
  return integer == nullptr ||
         (*integer >= limit->least && *integer <= limit->most && *integer % limit->step == 0);
}

bool AllowedSettings::allows_on(std::string_view name) const {
  if (is_withheld(name, true)) return false;
  const Limit* limit = limit_of(name);
  if (limit == nullptr) return true;
  if (limit->values.empty()) return setting(name).off != Value(limit->most);
  return std::any_of(limit->values.begin(), limit->values.end(),
                     [&](const Value& value) { return setting(name).off != value; });
}

bool AllowedSettings::is_pinned(std::string_view name) const {
  return limit_of(name) != nullptr && limit_of(name)->pinned;
}

std::vector<Value> AllowedSettings::listed(std::string_view name) const {
  const Limit* limit = limit_of(name);
  if (limit == nullptr || holds(limit->values, true)) return {};
  std::vector<Value> values = limit->values;
  std::erase_if(values, [&](const Value& value) { return setting(name).off == value; });
  return values;
}

int64_t AllowedSettings::nearest(std::string_view name, int64_t wanted) const {
  const Limit* limit = limit_of(name);
  if (limit == nullptr || limit->most == INT64_MAX) return wanted;
  const int64_t value = round_up(std::clamp(wanted, limit->least, limit->most), limit->step);
  return value > limit->most ? value - limit->step : value;
}

std::optional<std::string> AllowedSettings::first_outside(const SettingValues& setting_values) const {
  for (const auto& [name, value] : setting_values) {
    if (!allows(name, value)) return fmt::format("{}={}", name, to_string(value));
  }
  return std::nullopt;
}

Names AllowedSettings::features() const {
  Names all;
  for (const Setting& setting : settings_) {
    if (setting.kind != Setting::Kind::choice && setting.off && allows_on(setting.name))
      all.push_back(setting.name);
    for (const std::string& choice : setting.choices) {
      if (setting.off != Value(choice) && allows(setting.name, choice))
        all.push_back(feature_name(setting, choice));
    }
    for (const Value& value : counted_numbers(*this, setting))
      all.push_back(setting.name + "=" + to_string(value));
  }
  return all;
}

Names AllowedSettings::features_of(const SettingValues& setting_values) const {
  Names found;
  const auto add = [&](const std::string& feature) {
    if (!feature.empty() && !contains(found, feature)) found.push_back(feature);
  };
  for (const auto& [name, value] : setting_values) {
    const Setting& own = setting(name);
    add(feature_name(own, value));
    if (holds(counted_numbers(*this, own), value)) add(name + "=" + to_string(value));
  }
  return found;
}

Json AllowedSettings::to_json() const {
  Json json = Json::object();
  for (const Setting& setting : settings_) {
    const Limit* limit = limit_of(setting.name);
    Json& entry = json[setting.name];
    if (limit == nullptr) {
      entry = "any";
    } else if (limit->values.empty()) {
      entry = {{"min", limit->least}, {"max", limit->most}, {"multiple_of", limit->step}};
    } else {
      for (const Value& value : limit->values) entry.push_back(attncheck::to_json(value));
    }
  }
  return json;
}

Names AllowedSettings::describe_limits() const {
  Names lines;
  for (const auto& [name, limit] : limits_) {
    Names values;
    for (const Value& value : limit.values) values.push_back(to_string(value));
    const std::string step = limit.step == 1 ? "" : fmt::format(", in multiples of {}", limit.step);
    lines.push_back(fmt::format("{}: {}", name,
                                values.empty()
                                    ? fmt::format("{} to {}{}", nearest(name, limit.least), limit.most, step)
                                    : join(values)));
  }
  return lines;
}

}  // namespace attncheck
