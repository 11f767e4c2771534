#include "harness/domain.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/json.h"

namespace attncheck {
namespace {

Value checked_value(const Knob& knob, const Json& json) {
  if (knob.kind == Knob::Kind::flag || (knob.off && json.is_boolean())) {
    return json_flag(json, knob.name) ? Value(true) : knob.off.value_or(false);
  }
  if (knob.kind == Knob::Kind::integer) return json_integer(json, knob.name, knob.least, knob.most);
  if (knob.kind == Knob::Kind::real) {
    return json_real(json, knob.name, static_cast<double>(knob.least), static_cast<double>(knob.most));
  }
  std::string choice = json_text(json, knob.name);
  expect_known(knob.name, choice, knob.choices);
  return choice;
}

bool holds(const std::vector<Value>& values, const Value& value) {
  return std::find(values.begin(), values.end(), value) != values.end();
}

std::string feature_name(const Knob& knob, const Value& value) {
  if (knob.off == value) return "";
  if (knob.kind == Knob::Kind::choice) return knob.name + "=" + to_string(value);
  return knob.off ? knob.name : "";
}

}  // namespace

Domain::Domain(Knobs knobs) : knobs_(std::move(knobs)) {
  for (const Knob& knob : knobs_) {
    if (knob.only) limits_[knob.name].values = {*knob.only};
  }
}

bool Domain::has(std::string_view name) const {
  return std::any_of(knobs_.begin(), knobs_.end(), [&](const Knob& knob) { return knob.name == name; });
}

const Knob& Domain::knob(std::string_view name) const {
  Names names;
  for (const Knob& knob : knobs_) {
    if (knob.name == name) return knob;
    names.push_back(knob.name);
  }
  expect_known("setting", name, names);
  throw std::logic_error("unreachable");
}

const Domain::Limit* Domain::limit_of(std::string_view name) const {
  const auto found = limits_.find(name);
  return found == limits_.end() ? nullptr : &found->second;
}

void Domain::restrict(const std::string& name, const Json& allowed) {
  const Knob& target = knob(name);
  Limit limit;
  limits_.erase(name);
  if (allowed == "any") return;
  if (allowed.is_object() && target.kind == Knob::Kind::integer) {
    expect_fields(allowed, name, {"min", "max", "multiple_of"});
    limit.least =
        json_integer(allowed.value("min", Json(target.least)), name + ".min", target.least, target.most);
    limit.most =
        json_integer(allowed.value("max", Json(target.most)), name + ".max", limit.least, target.most);
    limit.step = json_integer(allowed.value("multiple_of", Json(1)), name + ".multiple_of", 1, target.most);
    if (round_up(limit.least, limit.step) > limit.most) reject("{} allows no value", name);
  } else {
    for (const Json& item : allowed.is_array() ? allowed : Json::array({allowed})) {
      limit.values.push_back(checked_value(target, item));
    }
    if (limit.values.empty()) reject("{} allows no value", name);
  }
  limits_[name] = limit;
}

void Domain::pin(const std::string& setting) {
  const size_t equals = setting.find('=');
  if (equals == std::string::npos) reject("expected NAME=VALUE");
  const Knob& target = knob(setting.substr(0, equals));
  const std::string text = setting.substr(equals + 1);
  const Json parsed = Json::parse(text, nullptr, false);
  const Value value = checked_value(target, parsed.is_boolean() || parsed.is_number() ? parsed : Json(text));
  const bool any_on = value == Value(true) && target.kind != Knob::Kind::flag;
  if (!(any_on ? allows_on(target.name) : allows(target.name, value))) {
    reject("{} rules that out", is_pinned(target.name) ? "an earlier --set" : "the backend's contract");
  }
  Limit limit = limits_.contains(target.name) ? limits_[target.name] : Limit{};
  const std::vector<Value> on_values = listed(target.name);
  limit.values = any_on && !on_values.empty() ? on_values : std::vector<Value>{value};
  limit.pinned = true;
  limits_[target.name] = limit;
}

bool Domain::allows(std::string_view name, const Value& value) const {
  const Limit* limit = limit_of(name);
  if (limit == nullptr) return true;
  if (!limit->values.empty()) {
    if (holds(limit->values, value)) return true;
    if (!holds(limit->values, true) || knob(name).off == value) return false;
  }
  const auto* integer = std::get_if<int64_t>(&value);
  return integer == nullptr ||
         (*integer >= limit->least && *integer <= limit->most && *integer % limit->step == 0);
}

bool Domain::allows_on(std::string_view name) const {
  const Limit* limit = limit_of(name);
  if (limit == nullptr) return true;
  if (limit->values.empty()) return knob(name).off != Value(limit->most);
  return std::any_of(limit->values.begin(), limit->values.end(),
                     [&](const Value& value) { return knob(name).off != value; });
}

bool Domain::is_pinned(std::string_view name) const {
  return limit_of(name) != nullptr && limit_of(name)->pinned;
}

std::vector<Value> Domain::listed(std::string_view name) const {
  const Limit* limit = limit_of(name);
  if (limit == nullptr || holds(limit->values, true)) return {};
  std::vector<Value> values = limit->values;
  std::erase_if(values, [&](const Value& value) { return knob(name).off == value; });
  return values;
}

int64_t Domain::nearest(std::string_view name, int64_t wanted) const {
  const Limit* limit = limit_of(name);
  if (limit == nullptr || limit->most == INT64_MAX) return wanted;
  const int64_t value = round_up(std::clamp(wanted, limit->least, limit->most), limit->step);
  return value > limit->most ? value - limit->step : value;
}

std::optional<std::string> Domain::first_outside(const Traits& traits) const {
  for (const auto& [name, value] : traits) {
    if (!allows(name, value)) return fmt::format("{}={}", name, to_string(value));
  }
  return std::nullopt;
}

Names Domain::features() const {
  Names all;
  for (const Knob& knob : knobs_) {
    if (knob.kind != Knob::Kind::choice && knob.off && allows_on(knob.name)) all.push_back(knob.name);
    for (const std::string& choice : knob.choices) {
      if (knob.off != Value(choice) && allows(knob.name, choice)) all.push_back(feature_name(knob, choice));
    }
  }
  return all;
}

Names Domain::features_of(const Traits& traits) const {
  Names found;
  for (const auto& [name, value] : traits) {
    const std::string feature = feature_name(knob(name), value);
    if (!feature.empty() && !contains(found, feature)) found.push_back(feature);
  }
  return found;
}

Json Domain::to_json() const {
  Json json = Json::object();
  for (const Knob& knob : knobs_) {
    const Limit* limit = limit_of(knob.name);
    Json& entry = json[knob.name];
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

Names Domain::describe_limits() const {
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
