#include "harness/ops/attention/attention_paths.h"

#include <cmath>

namespace attncheck {

Contract::Schema path_schema(const Names& inputs, const Names& lacking, const Settings& own_settings) {
  const Names never{"form",      "causal",      "window_right", "custom_mask", "mask_dtype",
                    "positions", "lq_above_lk", "empty_rows",   "empty_lse",   "alibi_lse"};
  const auto lacks = [&](const std::string& name) {
    return contains(never, name) || contains(lacking, name);
  };
  Contract::Schema schema = attention_operation().schema;
  schema.inputs = inputs;
  std::erase_if(schema.settings, [&](const Setting& setting) { return lacks(setting.name); });
  schema.settings.insert(schema.settings.end(), own_settings.begin(), own_settings.end());
  std::erase_if(schema.fields, lacks);
  schema.fields.emplace_back("states");
  return schema;
}

void keep_known(SettingValues& setting_values, const Contract& contract) {
  std::erase_if(setting_values, [&](const auto& trait) { return !contract.supports.has(trait.first); });
}

// The bound knows one rounding, made at every merge. It gets the one that compounds to the same total.
reference::Arithmetic path_arithmetic(const AttentionArgs& args, const Contract& contract, int64_t merges,
                                      int64_t stores) {
  Contract outer = contract;
  const std::string& format = contract.arithmetic.states;
  outer.arithmetic.partials = format == "auto" ? name_of(args.out_dtype) : format;
  const reference::Rounding states = outer.arithmetic_for(args.q.dtype, args.out_dtype).partials;

  reference::Arithmetic all = contract.arithmetic_for(args.q.dtype, args.out_dtype);
  const auto mean = [inner = static_cast<double>(all.merges), merges, stores](double partial, double state) {
    return (inner * partial + static_cast<double>(stores) * state) / (inner + static_cast<double>(merges));
  };
  all.partials.relative = std::expm1(mean(std::log1p(all.partials.relative), std::log1p(states.relative)));
  all.partials.absolute = mean(all.partials.absolute, states.absolute);
  all.merges += merges;
  return all;
}

}  // namespace attncheck
