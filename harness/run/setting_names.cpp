#include "harness/run/setting_names.h"

#include "core/error.h"
#include "core/json.h"
#include "harness/ops/registry.h"

namespace attncheck {

void expect_names_of_some_operation(const CaseOptions& options, const ContractOf& contract_of) {
  Names settings;
  Names fields;
  for (const Operation& operation : operations()) {
    if (!contract_of(operation.name)) continue;
    const Contract usual = operation.contract("");
    const Json supports = Json::parse(usual.to_json()).at("supports");
    for (const auto& item : supports.items()) {
      if (contains(fields, item.key())) continue;
      fields.push_back(item.key());
      if (usual.supports.has(item.key())) settings.push_back(item.key());
    }
  }
  if (fields.empty()) return;
  for (const std::string& setting : options.settings) {
    in_context("--set " + setting,
               [&] { expect_known("setting", setting.substr(0, setting.find('=')), settings); });
  }
  if (options.contract.empty()) return;
  const Json contract = parse_json_object(options.contract, "the contract");
  if (contract.contains("supports")) expect_fields(contract["supports"], "supports", fields);
}

}  // namespace attncheck
