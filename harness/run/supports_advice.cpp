#include "harness/run/supports_advice.h"

#include <fmt/core.h>

#include <algorithm>

#include "harness/run/run_report.h"
#include "harness/run/supports_search.h"

namespace attncheck {
namespace {

// An error that depends on these depends on the tensors' values, on unused memory or on an earlier call. It
// is a bug, so the advice leaves its cases in.
const Names kNeverLimited{"family", "cached_keys", "non_finite", "poison", "calls"};

std::string entry_text(const Json& entry) {
  Names parts;
  if (entry.is_array()) {
    for (const Json& item : entry) parts.push_back(to_text(item));
    return "[" + join(parts) + "]";
  }
  if (!entry.is_object()) return to_text(entry);
  for (const auto& item : entry.items())
    parts.push_back(fmt::format("{}: {}", to_text(item.key()), entry_text(item.value())));
  return "{" + join(parts) + "}";
}

// The entries of a contract's `supports` that differ from the default, as short as they can be written.
Json own_supports(const Contract& contract) {
  const Json usual = Json::parse(contract.operation->contract("").to_json()).at("supports");
  const Json all = Json::parse(contract.to_json()).at("supports");
  Json own = Json::object();
  for (const auto& item : all.items()) {
    if (item.value() == usual.at(item.key())) continue;
    Json& entry = own[item.key()] = item.value();
    if (!contract.supports.has(item.key())) continue;
    const Setting& setting = contract.supports.setting(item.key());
    if (entry.is_object()) {
      if (entry["min"] == setting.least) entry.erase("min");
      if (entry["max"] == setting.most) entry.erase("max");
      if (entry["multiple_of"] == 1) entry.erase("multiple_of");
    } else if (entry.is_array() && entry.size() == 1) {
      entry = setting.off && entry[0] == to_json(*setting.off) ? Json(false) : Json(entry[0]);
    }
  }
  return own;
}

// What `entry` rules out, of all that `present` allows.
std::string left_out_text(const Setting& setting, const SettingLimit& limit, const Json& entry,
                          const AllowedSettings& present) {
  if (entry == false) return setting.name;
  if (entry == true) return "cases without " + setting.name;
  Names parts;
  if (setting.kind == Setting::Kind::choice) {
    for (size_t i = 0; i < setting.choices.size(); ++i) {
      if (!limit.allows(static_cast<SettingCode>(i)) && present.allows(setting.name, setting.choices[i]))
        parts.push_back(setting.choices[i]);
    }
    return setting.name + " " + join(parts);
  }
  if (!entry.is_object()) {
    for (const Json& item : entry) parts.push_back(item == false ? "off" : to_text(item));
    return setting.name + " other than " + join(parts);
  }
  if (limit.least > setting.least) parts.push_back(fmt::format("below {}", limit.least));
  if (limit.most < setting.most) parts.push_back(fmt::format("above {}", limit.most));
  if (limit.step > 1) parts.push_back(fmt::format("not a multiple of {}", limit.step));
  return setting.name + " " + join(parts, " or ");
}

// It may be one among 200 refusals.
std::string first_fault(const OperationReport& report) {
  for (const CaseRecord& record : report.cases) {
    if (record.result.verdict.failed() && !record.result.verdict.refusal)
      return fmt::format(", such as case {}", record.index);
  }
  return "";
}

}  // namespace

SupportsAdvice advise_supports(const CaseSource& source, const OperationReport& report,
                               const KernelFn& kernel, Seconds time) {
  const auto is_new_refusal = [](const CaseRecord& record) {
    return record.result.verdict.refusal && record.known.empty();
  };
  if (time <= Seconds(0) || std::ranges::none_of(report.cases, is_new_refusal)) return {};
  const FoundLimits found = search_limits(source, report, kernel, time);

  const AllowedSettings& present = source.contract.supports;
  Json supports = own_supports(source.contract);
  Names unchecked;
  Names accidents;
  bool leaves_errors = found.leaves_refusals;
  for (const SettingLimit& limit : found.limits) {
    const Setting& setting = source.operation->schema.settings[limit.setting];
    leaves_errors = leaves_errors || contains(kNeverLimited, setting.name);
    if (contains(kNeverLimited, setting.name)) continue;
    const Json& entry = supports[setting.name] = supports_entry(setting, limit, present);
    unchecked.push_back(left_out_text(setting, limit, entry, present));
    if (const auto error = found.accidents.find(limit.setting); error != found.accidents.end())
      accidents.push_back(fmt::format("{} gave {}", unchecked.back(), error->second));
  }
  if (unchecked.empty()) return {};
  std::string text = join(unchecked, "; ");
  if (!found.is_finished) {
    text += ". The search ran out of --shrink-time, so errors may remain and sizes may be too narrow";
  } else if (leaves_errors) {
    text += ". Some errors remain: leaving their cases out could hide a bug";
  }
  if (!accidents.empty()) text += ". These may be BUGS, and not limits: " + join(accidents, "; ");
  if (found.has_faults)
    text += fmt::format(". The kernel also FAILS on cases that it takes{}; that contract keeps them",
                        first_fault(report));
  return {entry_text(supports), text};
}

}  // namespace attncheck
