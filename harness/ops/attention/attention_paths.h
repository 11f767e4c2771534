// What the operations that equal causal attention take from `attention`.
#pragma once

#include "harness/ops/attention/attention.h"
#include "harness/ops/attention/attention_spec.h"
#include "reference/attention/attention.h"

namespace attncheck {

Operation cascade_attention_operation();
Operation dcp_attention_operation();

// Attention's schema with other inputs, less the settings and fields that no such path has or that are in
// `lacking`, and with the field `states`.
Contract::Schema path_schema(const Names& inputs, const Names& lacking, const Settings& own_settings);

// Drops the traits that name no setting of the contract's operation.
void keep_known(SettingValues& setting_values, const Contract& contract);

// The contract's arithmetic inside each pass. Then a value passes through `merges` more merges, and is stored
// `stores` times in the format of the field `states`.
reference::Arithmetic path_arithmetic(const AttentionArgs& args, const Contract& contract, int64_t merges,
                                      int64_t stores);

// The verdict on `out` and `lse`, in the contract's conventions.
Verdict judge_attention(AttentionArgs args, const Contract& contract, const reference::Arithmetic& arithmetic,
                        const Tensors& actual, const reference::KeyFinder& find_key = {});

// Operation's hooks of these names, given the case's arguments.
Tensors defined_state(const AttentionArgs& args, const Contract& contract, const Tensors& actual);
Case vary_scale(Case c, double scale);

// The same shapes with shorter requests, which leaves a kernel that keeps a schedule with another.
Case vary_lengths(Case c, const AttentionArgs& args);
std::optional<SingleRequest> single_request_of(const Case& c, const AttentionArgs& args, int64_t pick);
void window_to_kernel(Case& call, Placement& placement, const Contract& contract);

AnySpec generate_path(Path path, Draw& draw, const DrawContext& context);

// These turn the attention case that a spec has built into one of its path, and give it its placement.
Case as_cascade(const AttentionSpec& spec, Case c, const Contract& contract);
Case as_dcp(const AttentionSpec& spec, Case c, const Contract& contract);

}  // namespace attncheck
