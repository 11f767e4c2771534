#include "harness/run/selection.h"

#include <algorithm>

#include "core/error.h"
#include "harness/ops/registry.h"
#include "harness/run/served.h"
#include "harness/run/setting_names.h"

namespace attncheck {
namespace {

// A sampler that gives each trial a block of 1,024 threads, as FlashInfer's does, spends about 17,000
// warp-instructions on it. This leaves room for slower ones.
constexpr int64_t kStepsOfATrial = 40'000;

bool has_setting(const Operation& operation, const std::string& setting) {
  return AllowedSettings(operation.schema.settings).has(setting.substr(0, setting.find('=')));
}

// Rejects a contract or settings that leave no case.
CaseSource source_for(const Operation& operation, const std::string& contract_json, const Names& settings,
                      const CaseOptions& options) {
  const Contract contract = in_context(operation.name, [&] { return operation.contract(contract_json); });
  CaseSource source{&operation, contract, contract.supports, options.size.value_or(Size::quick),
                    options.seed};
  if (options.emulation) source.most_trials = std::max<int64_t>(options.emulation.steps / kStepsOfATrial, 1);
  for (const std::string& setting : settings)
    in_context(fmt::format("--set {} for {}", setting, operation.name), [&] { source.allowed.pin(setting); });
  in_context(operation.name, [&] { source.expect_cases(); });
  return source;
}

// Rejects a source that the model or the shapes leave no case.
void add_source(Selection& selection, CaseSource source, const Served& served) {
  const Names notes = in_context(source.operation->name, [&] { return served.narrow(source); });
  selection.notes.insert(selection.notes.end(), notes.begin(), notes.end());
  selection.sources.push_back(std::move(source));
}

// Each operation must fit. A setting applies to those that have it, and one of them must.
Selection select_named(const CaseOptions& options, const ContractOf& contract_of, const Served& served) {
  for (const std::string& op : options.ops) operation_named(op);
  served.expect_taken_by(options.ops);
  Selection selection{.notes = served.notes()};
  for (const Operation& operation : operations()) {
    if (!contains(options.ops, operation.name)) continue;
    const std::optional<std::string> own = contract_of(operation.name);
    if (!own) reject("the backend does not have {}", operation.name);
    Names settings = options.settings;
    std::erase_if(settings, [&](const std::string& setting) {
      return !has_setting(operation, setting) &&
             std::any_of(options.ops.begin(), options.ops.end(),
                         [&](const std::string& op) { return has_setting(operation_named(op), setting); });
    });
    add_source(selection,
               source_for(operation, options.contract.empty() ? *own : options.contract, settings, options),
               served);
  }
  return selection;
}

// A misfit is no error here, or adding an operation would break commands that ran before.
Selection select_fitting(const CaseOptions& options, const ContractOf& contract_of, const Served& served) {
  Selection selection{.notes = served.notes()};
  std::optional<std::string> nearest_misfit;
  int64_t most_known = -1;
  for (const Operation& operation : operations()) {
    const std::optional<std::string> own = contract_of(operation.name);
    if (!own) continue;
    if (options.contract.empty()) source_for(operation, *own, {}, options);  // a broken backend is an error
    if (const std::string reason = served.irrelevant_to(operation.name); !reason.empty()) {
      selection.left_out.push_back({operation.name, reason});
      if (!nearest_misfit) nearest_misfit = fmt::format("{}: {}", operation.name, reason);
      continue;
    }
    try {
      add_source(selection,
                 source_for(operation, options.contract.empty() ? *own : options.contract, options.settings,
                            options),
                 served);
    } catch (const BadInput& misfit) {
      const int64_t known =
          std::count_if(options.settings.begin(), options.settings.end(),
                        [&](const std::string& setting) { return has_setting(operation, setting); });
      const bool lacks_one = known < std::ssize(options.settings);
      selection.left_out.push_back(
          {operation.name, lacks_one ? "--set names a setting that it lacks" : misfit.what()});
      if (known <= most_known) continue;
      most_known = known;
      nearest_misfit = misfit.what();
    }
  }
  if (selection.sources.empty()) expect_names_of_some_operation(options, contract_of);
  if (selection.sources.empty())
    reject("{}", nearest_misfit.value_or("the backend has none of the operations"));
  return selection;
}

}  // namespace

Selection select_operations(const CaseOptions& options, const ContractOf& contract_of) {
  const Served served(options);
  return options.ops.empty() ? select_fitting(options, contract_of, served)
                             : select_named(options, contract_of, served);
}

}  // namespace attncheck
