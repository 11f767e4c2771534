#include "harness/ops/attention/attention_paths.h"

namespace attncheck {

SettingRows<AttentionSpec, AttentionArgs> path_settings(Names more) {
  more.insert(more.end(), {"dtype",
                           "kv_dtype",
                           "out_dtype",
                           "other_out_dtype",
                           "index_dtype",
                           "mixed_indices",
                           "family",
                           "batch",
                           "lq",
                           "lk",
                           "kv_heads",
                           "group",
                           "head_dim",
                           "head_dim_v",
                           "unequal_head_dims",
                           "softcap",
                           "custom_scale",
                           "negative_scale",
                           "sinks",
                           "infinite_sinks",
                           "sink_dtype",
                           "padding",
                           "many_tiles",
                           "long_context"});
  return settings_of<AttentionSpec>().only(more);
}

void drop_other_params(Params& params, const Contract& contract) {
  std::erase_if(params, [&](const auto& param) {
    return param.first != "scale" && !contract.supports.has(param.first);
  });
}

reference::Arithmetic path_arithmetic(const AttentionArgs& args, const Contract& contract, int64_t merges,
                                      int64_t stores) {
  Contract outer = contract;
  const Precision stored = contract.arithmetic.states;
  outer.arithmetic.partials = stored == Precision::automatic ? precision_of(args.out_dtype) : stored;
  reference::Arithmetic all = contract.arithmetic_for(args.q.dtype, args.out_dtype);
  all.states = outer.arithmetic_for(args.q.dtype, args.out_dtype).partials;
  all.pass_merges = merges;
  all.pass_stores = stores;
  return all;
}

}  // namespace attncheck
