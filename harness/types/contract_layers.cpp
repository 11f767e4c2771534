#include "harness/types/contract_layers.h"

#include <algorithm>
#include <array>
#include <functional>

#include "core/arguments.h"
#include "core/error.h"
#include "core/spellings.h"

namespace attncheck {
namespace {

constexpr std::array kTypeTables{"by_dtype", "by_kv_dtype"};

bool is_type_table(std::string_view name) { return std::ranges::count(kTypeTables, name) > 0; }

// Removes the fields that `own` has from the entries of a table by type that `covers` accepts.
void displace(Json& section, const std::string& table, const Json& own,
              const std::function<bool(const std::string&)>& covers) {
  if (!section.contains(table)) return;
  expect_object(section[table], table);
  for (const auto& entry : section[table].items()) {
    expect_object(entry.value(), table + "." + entry.key());
    for (const auto& field : own.items()) {
      if (covers(entry.key())) entry.value().erase(field.key());
    }
  }
}

bool is_fp8_name(const std::string& name) {
  return std::ranges::any_of(kInputTypes, [&](DType type) { return is_fp8(type) && name_of(type) == name; });
}

// Fields replace fields, also those for one type, which would win. A table by type is laid over the other one
// type by type.
void lay_over(Json& section, const Json& own, const std::string& what) {
  expect_object(section, what);
  expect_object(own, what);
  for (const char* table : kTypeTables)
    displace(section, table, own, [](const std::string& /*type*/) { return true; });
  for (const auto& item : own.items()) {
    if (!is_type_table(item.key()) || !section.contains(item.key())) {
      section[item.key()] = item.value();
      continue;
    }
    expect_object(item.value(), item.key());
    if (const auto fp8 = item.value().find("fp8"); fp8 != item.value().end() && fp8->is_object())
      displace(section, item.key(), *fp8, is_fp8_name);
    for (const auto& type : item.value().items()) {
      lay_over(*section[item.key()].emplace(type.key(), Json::object()).first, type.value(),
               item.key() + "." + type.key());
    }
  }
}

Names type_keys() {
  Names types = names_of(kInputTypes);
  types.emplace_back("fp8");
  return types;
}

void respell_tables(Json& layer) {
  for (const char* table : kTypeTables) {
    if (!layer.contains("arithmetic") || !layer["arithmetic"].contains(table)) continue;
    Json& given = layer["arithmetic"][table];
    expect_object(given, table);
    Json respelt = Json::object();
    for (const auto& entry : given.items()) {
      const std::string type = type_key(entry.key());
      if (!respelt.emplace(type, entry.value()).second)
        reject("{} has {} twice, in two spellings", table, type);
    }
    given = respelt;
  }
}

}  // namespace

std::string type_key(const std::string& typed) { return our_spelling("the type", typed, type_keys()); }

void respell_types(Json& contract) {
  respell_tables(contract);
  if (!contract.contains("operations") || !contract["operations"].is_object()) return;
  for (Json& own : contract["operations"]) respell_tables(own);
}

void apply_own_operation(Json& contract, const Contract::Schema& schema) {
  const Json operations = contract.value("operations", Json::object());
  contract.erase("operations");
  expect_object(operations, "operations");
  for (const auto& entry : operations.items()) {
    expect_known("operation in the contract", entry.key(), schema.operations);
    expect_fields(entry.value(), "operations." + entry.key(),
                  {"supports", "arithmetic", "conventions", "promises"});
    if (entry.key() != schema.operation) continue;
    for (const auto& section : entry.value().items())
      lay_over(*contract.emplace(section.key(), Json::object()).first, section.value(), section.key());
  }
}

Contract::FieldsByType take_fields_by_type(Json& contract, const char* table, const Names& known,
                                           const Names& wanted) {
  if (!contract.contains("arithmetic") || !contract["arithmetic"].contains(table)) return {};
  const Json given = contract["arithmetic"][table];
  contract["arithmetic"].erase(table);
  expect_object(given, table);
  // A cache with scales goes by its `kv_format`.
  const Names formats = std::string_view(table) == "by_kv_dtype" ? Names{"token", "q8_0", "nvfp4"} : Names{};
  for (const auto& entry : given.items()) {
    if (!contains(formats, entry.key()))
      known_spelling(fmt::format("type in {}", table), entry.key(), type_keys());
    expect_fields(entry.value(), fmt::format("{}.{}", table, entry.key()), known);
  }
  Contract::FieldsByType found;
  Names keys = names_of(kInputTypes);
  keys.insert(keys.end(), formats.begin(), formats.end());
  for (const std::string& key : keys) {
    const bool is_narrow = !contains(formats, key) && is_fp8(dtype_named(key));
    Json fields = is_narrow ? given.value("fp8", Json::object()) : Json::object();
    fields.update(given.value(key, Json::object()));
    for (const std::string& name : known) {
      if (!contains(wanted, name)) fields.erase(name);
    }
    if (!fields.empty()) found[key] = to_text(fields);
  }
  return found;
}

}  // namespace attncheck
