// What `cascade_attention` and `dcp_attention` share. Both equal causal attention over a block table.
#pragma once

#include "harness/ops/attention/attention.h"
#include "harness/ops/attention/attention_spec.h"
#include "reference/attention/attention.h"

namespace attncheck {

// The settings of attention that both paths take, and then `more`.
SettingRows<AttentionSpec, AttentionArgs> path_settings(Names more);

// The contract's arithmetic inside each pass. Then a value passes through `merges` more merges, and is stored
// `stores` times in the format of the field `states`.
reference::Arithmetic path_arithmetic(const AttentionArgs& args, const Contract& contract, int64_t merges,
                                      int64_t stores);

// These turn the attention case that a spec has built into one of its path.
Case as_cascade(const AttentionSpec& spec, Case c, const Contract& contract);
Case as_dcp(const AttentionSpec& spec, Case c, const Contract& contract);

// Drops the parameters of attention that the contract's operation has no setting for.
void drop_other_params(Params& params, const Contract& contract);

}  // namespace attncheck
