#include "harness/types/contract_layers.h"

#include "core/arguments.h"
#include "core/error.h"

namespace attncheck {
namespace {

// Fields replace fields, but a table by type is laid over the other one type by type.
void lay_over(Json& section, const Json& own, const std::string& what) {
  expect_object(section, what);
  expect_object(own, what);
  for (const auto& item : own.items()) {
    if ((item.key() != "by_dtype" && item.key() != "by_kv_dtype") || !section.contains(item.key())) {
      section[item.key()] = item.value();
      continue;
    }
    Json& table = section[item.key()];
    expect_object(table, item.key());
    expect_object(item.value(), item.key());
    for (const auto& type : item.value().items())
      lay_over(*table.emplace(type.key(), Json::object()).first, type.value(), item.key() + "." + type.key());
  }
}

}  // namespace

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
  Names types = names_of(kInputTypes);
  types.emplace_back("fp8");
  expect_object(given, table);
  for (const auto& entry : given.items()) {
    expect_known(fmt::format("type in {}", table), entry.key(), types);
    expect_fields(entry.value(), fmt::format("{}.{}", table, entry.key()), known);
  }
  Contract::FieldsByType found;
  for (const DType type : kInputTypes) {
    Json fields = is_fp8(type) ? given.value("fp8", Json::object()) : Json::object();
    fields.update(given.value(name_of(type), Json::object()));
    for (const std::string& name : known) {
      if (!contains(wanted, name)) fields.erase(name);
    }
    if (!fields.empty()) found[name_of(type)] = to_text(fields);
  }
  return found;
}

}  // namespace attncheck
