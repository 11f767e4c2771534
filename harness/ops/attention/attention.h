// What the operations that equal attention take from `attention`.
#pragma once

#include "harness/types/operation.h"
#include "reference/attention/attention.h"

namespace attncheck {

bool has_custom_scale(const AttentionArgs& args);

// Reads no element other than lengths.
CaseInfo describe_attention(const AttentionArgs& args);

// For requests that have more keys than those that `args` pages.
CaseInfo describe_attention(const AttentionArgs& args, const std::vector<Request>& requests);

// The fields of a contract that every operation with a softmax over keys has, and then `more`.
Names softmax_fields(const Names& more);

// The contract's arithmetic for a case of `attention`.
reference::Arithmetic attention_arithmetic(const AttentionArgs& args, const Contract& contract);

// The verdict on `out` and `lse`, in the contract's conventions.
Verdict judge_attention(AttentionArgs args, const Contract& contract, const reference::Arithmetic& arithmetic,
                        const Tensors& actual, const reference::KeyFinder& find_key = {});

// `out` and `lse` without their padding rows.
Tensors defined_state(const AttentionArgs& args, const Contract& contract, const Tensors& actual);

void window_to_kernel(Case& call, Placement& placement, const Contract& contract);

// For warm-up cases. Shorter requests leave a kernel that keeps its schedule with the wrong one.
Case vary_scale(Case c, double scale);
Case vary_lengths(Case c, const AttentionArgs& args);

// The same case with only these requests, in this order, and no padding rows. Paged caches stay whole.
Case select_requests(const Case& c, const std::vector<int64_t>& indices);
Case select_requests(const Case& c, const AttentionArgs& args, const std::vector<int64_t>& indices);
std::optional<SingleRequest> single_request_of(const Case& c, const AttentionArgs& args, int64_t pick);
Chunks request_chunks(const Case& c, const AttentionArgs& args, int64_t seed);

}  // namespace attncheck
