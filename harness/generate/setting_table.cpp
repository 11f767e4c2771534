#include "harness/generate/setting_table.h"

#include <algorithm>

#include "core/error.h"

namespace attncheck {
namespace {

// The integer types of the inputs, each once. A mask is made of bits, and so is left out.
DTypes index_types(const Tensors& inputs) {
  DTypes types = kIndexTypes;
  std::erase_if(types, [&](DType type) {
    return std::ranges::none_of(inputs, [&](const auto& input) {
      return input.second.dtype == type && !input.first.ends_with("_mask");
    });
  });
  return types;
}

void append(SettingValues& values, const SettingValues& more) {
  values.insert(values.end(), more.begin(), more.end());
}

// "; causal" or "; softcap 30".
std::string summary_of(const SettingRow& row, const Value& value) {
  if (row.setting.kind == Setting::Kind::flag) return "; " + row.setting.name;
  const double* real = std::get_if<double>(&value);
  return "; " + row.setting.name + *row.separator +
         (real != nullptr ? fmt::format("{:g}", *real) : to_string(value));
}

}  // namespace

void add_value(SettingValues& values, const Setting& setting, const Value& value) {
  values.emplace_back(setting.name, value);
}

void SettingRow::read_as_input() {
  read = [](const Setting& own, const void* /*args*/, const Tensors& inputs, SettingValues& values) {
    add_value(values, own, inputs.contains(own.name));
  };
}

void SettingRow::draw_as_flag(double probability) {
  draw = [name = setting.name, probability](Draw& d, const DrawContext&) {
    return d.flag(name, probability);
  };
}

void SettingRow::draw_as_optional(double probability, Value (*propose)(Draw&)) {
  draw = [name = setting.name, probability, propose](Draw& d, const DrawContext&) {
    return d.optional(name, probability, [&] { return propose(d); });
  };
}

void SettingRow::draw_as_choice(const Draw::Weighted& options) {
  draw = [name = setting.name, options](Draw& d, const DrawContext&) { return d.choice(name, options); };
}

void SettingRow::draw_as_integer(int64_t (*propose)(Draw&, const DrawContext&)) {
  draw = [name = setting.name, propose](Draw& d, const DrawContext& context) {
    return d.integer(name, [&] { return propose(d, context); });
  };
}

SettingTable::SettingTable() = default;
SettingTable::SettingTable(const SettingTable& other) = default;
SettingTable& SettingTable::operator=(const SettingTable& other) = default;
SettingTable::~SettingTable() = default;

SettingRow& SettingTable::add(const Setting& setting) {
  if (std::ranges::any_of(rows_, [&](const SettingRow& each) { return each.setting.name == setting.name; }))
    throw std::logic_error(fmt::format("the setting '{}' has two rows", setting.name));
  return rows_.emplace_back(SettingRow{setting, setting.off});
}

SettingRow& SettingTable::add_index_dtype() {
  SettingRow& added = add(Setting::choice("index_dtype", names_of(kIndexTypes)));
  added.simplest = "i32";
  added.read = [](const Setting& own, const void* /*args*/, const Tensors& inputs, SettingValues& values) {
    for (const DType type : index_types(inputs)) add_value(values, own, name_of(type));
  };
  return added;
}

SettingRow& SettingTable::add_mixed_indices() {
  SettingRow& added = add(Setting::opt_in(Setting::flag("mixed_indices"), false));
  added.read = [](const Setting& own, const void* /*args*/, const Tensors& inputs, SettingValues& values) {
    add_value(values, own, index_types(inputs).size() > 1);
  };
  return added;
}

void SettingTable::add_part(const SettingTable& table, Part part) {
  for (const SettingRow& theirs : table.rows_)
    add(theirs.setting) = {theirs.setting, theirs.simplest, theirs.separator};
  parts_.push_back(std::move(part));
}

void SettingTable::keep_only(const Names& names) {
  if (!parts_.empty()) throw std::logic_error("the rows of a part cannot be dropped");
  for (const std::string& name : names) row(name);
  std::erase_if(rows_, [&](const SettingRow& each) { return !contains(names, each.setting.name); });
}

SettingRow& SettingTable::row(std::string_view name) {
  for (SettingRow& each : rows_) {
    if (each.setting.name == name) return each;
  }
  throw std::logic_error(fmt::format("the operation has no setting '{}'", name));
}

Settings SettingTable::settings() const {
  Settings all;
  for (const SettingRow& each : rows_) all.push_back(each.setting);
  return all;
}

SettingValues SettingTable::values_in_case(const void* args, const Tensors& inputs) const {
  SettingValues values;
  for (const Part& part : parts_) append(values, part.in_case(args, inputs));
  for (const SettingRow& each : rows_) {
    if (each.read) each.read(each.setting, args, inputs, values);
  }
  return values;
}

SettingValues SettingTable::values_in_spec(const void* spec) const {
  SettingValues values;
  for (const Part& part : parts_) append(values, part.in_spec(spec));
  for (const SettingRow& each : rows_) {
    if (each.get && !each.read) add_value(values, each.setting, each.get(each.setting, spec));
  }
  return values;
}

void SettingTable::draw(void* spec, Draw& d, const DrawContext& context) const {
  for (const SettingRow& each : rows_) {
    if (each.draw && d.allowed().has(each.setting.name)) each.set(each.setting, spec, each.draw(d, context));
  }
}

void SettingTable::add_params(const void* spec, Params& params) const {
  for (const SettingRow& each : rows_) {
    if (each.is_parameter) params[each.setting.name] = each.get(each.setting, spec);
  }
}

void SettingTable::drop_unasked_params(const AllowedSettings& allowed, Params& params) const {
  for (const SettingRow& each : rows_) {
    const Setting& setting = each.setting;
    const auto param = params.find(setting.name);
    if (each.is_parameter && param != params.end() && param->second == setting.only &&
        !allowed.allows_on(setting.name))
      params.erase(param);
  }
}

std::string SettingTable::summary(const SettingValues& values) const {
  std::string text;
  for (const SettingRow& each : rows_) {
    if (!each.separator) continue;
    for (const auto& [name, value] : values) {
      if (name == each.setting.name && value != each.simplest) text += summary_of(each, value);
    }
  }
  return text;
}

}  // namespace attncheck
