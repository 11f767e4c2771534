#include "harness/types/settings.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/json.h"

namespace attncheck {
namespace {

Value checked_value(const Setting& setting, const Json& json) {
  if (setting.kind == Setting::Kind::flag || (setting.off && json.is_boolean())) {
    return json_flag(json, setting.name) ? Value(true) : setting.off.value_or(false);
  }
  if (setting.kind == Setting::Kind::integer)
    return json_integer(json, setting.name, setting.least, setting.most);
  if (setting.kind == Setting::Kind::real) {
    return json_real(json, setting.name, static_cast<double>(setting.least),
                     static_cast<double>(setting.most));
  }
  std::string choice = json_text(json, setting.name);
  expect_known(setting.name, choice, setting.choices);
  return choice;
}

bool holds(const std::vector<Value>& values, const Value& value) {
  return std::find(values.begin(), values.end(), value) != values.end();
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
  Names names;
  for (const Setting& setting : settings_) {
    if (setting.name == name) return setting;
    names.push_back(setting.name);
  }
  expect_known("setting", name, names);
  throw std::logic_error("unreachable");
}

const AllowedSettings::Limit* AllowedSettings::limit_of(std::string_view name) const {
  const auto found = limits_.find(name);
  if (found != limits_.end()) return &found->second;
  expect_setting(name);
  return nullptr;
}

void AllowedSettings::restrict(const std::string& name, const Json& limit_json) {
  const Setting& target = setting(name);
  Limit limit;
  limits_.erase(name);
  if (limit_json == "any") return;
  if (limit_json.is_object() && target.kind == Setting::Kind::integer) {
    expect_fields(limit_json, name, {"min", "max", "multiple_of"});
    limit.least =
        json_integer(limit_json.value("min", Json(target.least)), name + ".min", target.least, target.most);
    limit.most =
        json_integer(limit_json.value("max", Json(target.most)), name + ".max", limit.least, target.most);
    limit.step =
        json_integer(limit_json.value("multiple_of", Json(1)), name + ".multiple_of", 1, target.most);
    if (round_up(limit.least, limit.step) > limit.most) reject("{} allows no value", name);
  } else {
    for (const Json& item : limit_json.is_array() ? limit_json : Json::array({limit_json})) {
      limit.values.push_back(checked_value(target, item));
    }
    if (limit.values.empty()) reject("{} allows no value", name);
  }
  limits_[name] = limit;
}

void AllowedSettings::pin(const std::string& assignment) {
  const size_t equals = assignment.find('=');
  if (equals == std::string::npos) reject("expected NAME=VALUE");
  const Setting& target = setting(assignment.substr(0, equals));
  const std::string text = assignment.substr(equals + 1);
  const Json parsed = Json::parse(text, nullptr, false);
  const Value value = checked_value(target, parsed.is_boolean() || parsed.is_number() ? parsed : Json(text));
  const bool any_on = value == Value(true) && target.kind != Setting::Kind::flag;
  if (!(any_on ? allows_on(target.name) : allows(target.name, value))) {
    reject("{} rules that out", is_pinned(target.name) ? "an earlier --set" : "the backend's contract");
  }
  Limit limit = limits_.contains(target.name) ? limits_[target.name] : Limit{};
  const std::vector<Value> on_values = listed(target.name);
  limit.values = any_on && !on_values.empty() ? on_values : std::vector<Value>{value};
  limit.pinned = true;
  limits_[target.name] = limit;
}

bool AllowedSettings::allows(std::string_view name, const Value& value) const {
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
  }
  return all;
}

Names AllowedSettings::features_of(const SettingValues& setting_values) const {
  Names found;
  for (const auto& [name, value] : setting_values) {
    const std::string feature = feature_name(setting(name), value);
    if (!feature.empty() && !contains(found, feature)) found.push_back(feature);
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
