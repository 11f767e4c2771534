// The general kernel of attention, for the calls that Prefill and Decode do not take.
#pragma once

#include "optimized/attention/attention.h"

namespace attncheck::optimized {

// What it adds to the contract of `attention`.
inline constexpr const char* kGeneralContract = R"({"supports": {
  "kv_format": "any", "token_dtype": "any", "scale_dtype": "any", "swizzle_v": "any", "cache_layout": "any",
  "chosen": "any", "chosen_block": "any", "chosen_heads": "any", "chosen_padding": "any",
  "chunk": "any", "chunks_back": "any", "spans": "any",
  "bias": "any", "head_bias": "any", "head_mask": "any"
}})";

bool needs_general_kernel(const AttentionArgs& args);

// These do for it what launch_attention and attention_workspace_bytes do for the others.
void launch_general_attention(const AttentionArgs& args, const States& output, Workspace workspace,
                              const Call& call);
int64_t general_workspace_bytes(const AttentionArgs& args, const Setup& setup, Workspace workspace);

}  // namespace attncheck::optimized
