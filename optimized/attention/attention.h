// The kernels of attention and merge_states, for launchers that are made of several passes. Each is compiled
// once, in its own source file.
#pragma once

#include "optimized/attention/batch.h"
#include "optimized/common/workspace.h"

namespace attncheck::optimized {

// Blocks that share one of an H100's multiprocessors.
inline constexpr int kResidentPrefillBlocks = 2;
inline constexpr int kResidentDecodeBlocks = 3;

// Packed rows in a block, by the larger head size.
constexpr int prefill_rows(int64_t width) { return width <= 128 ? 128 : 64; }

// A request with at most this many queries goes to decode, and any other to prefill.
GPU_HOST_DEVICE int decode_queries(int group) { return gpu::max(1, 32 / group); }

// The most keys that a request could have, from the shapes alone.
inline int64_t key_capacity(const Paging& paging) {
  return paging.form == KeyForm::ragged ? paging.pages : paging.table.shape.back() * paging.page_size;
}

inline constexpr int kMostWidth = 256;

inline int64_t widest_head(const AttentionArgs& args) { return gpu::max(args.head_dim(), args.head_dim_v()); }

// Calls `action` with a value of the operands' type. FP8 queries are widened to bf16, like the keys that go
// with them.
template <class Action>
void with_operand_type(const AttentionArgs& args, Action action) {
  if (args.q.dtype == DType::f32) throw gpu::Unsupported("q must be 16-bit or FP8");
  if (widest_head(args) > kMostWidth || args.head_dim() % kChunk != 0 || args.head_dim_v() % kChunk != 0)
    throw gpu::Unsupported("head sizes must be multiples of 8, up to 256");
  if (args.q.dtype == DType::f16) {
    action(gpu::F16{});
  } else {
    action(gpu::BF16{});
  }
}

// How to cut keys into splits, under the hint `num_splits`, if one split would take `blocks` blocks, of which
// `resident` share a multiprocessor.
struct SplitLimits {
  int most_splits;
  int least_keys;  // in a split; a multiple of 16

  SplitLimits(int64_t num_splits, const Setup& setup, int64_t blocks, int resident);
};

// Several fp32 states for each row.
struct PartialStates {
  Tensor outs;  // [T,H,S,Dv]
  Tensor lses;  // [T,H,S]

  PartialStates(Workspace& workspace, const AttentionArgs& args, int64_t tokens, int64_t states)
      : outs(workspace.take("the partial outputs", DType::f32,
                            {tokens, args.heads(), states, args.head_dim_v()})),
        lses(workspace.take("the partial LSEs", DType::f32, {tokens, args.heads(), states})) {}

  int64_t count() const { return lses.shape[2]; }
  States from(int64_t first) const {
    return {Rows(outs.slice(2, first, count())), Table<float>(lses.slice(2, first, count()))};
  }
};

// The output has a type of its own, whatever args.out_dtype. What the pass takes of the workspace is free
// again after it, and attention_workspace_bytes says where that would end.
void launch_attention(const AttentionArgs& args, const States& output, Workspace workspace, const Call& call,
                      const Shard& shard = {});
int64_t attention_workspace_bytes(const AttentionArgs& args, const Setup& setup, Workspace workspace);

// Writes a state for each `part_keys` keys. Every request goes to the prefill kernel, so a row's bits do not
// depend on how many rows there are.
void launch_attention_parts(const AttentionArgs& args, const States& output, int parts, int part_keys,
                            const Call& call);

// Merges into the call's outputs, and leaves the rows past the last request alone.
void launch_merge(const PartialStates& states, const Tensor& cu_seqlens_q, const Call& call);

// Merges every row into the call's outputs, from outs [S,T,H,Dv] and lses [S,T,H].
void launch_merge_states(const Tensor& outs, const Tensor& lses, const Call& call);

// What these kernels take. A launcher that runs them merges it into its own contract.
inline constexpr const char* kAttentionKernelsContract = R"({"supports": {
  "dtype": ["f16", "bf16", "e4m3fn", "e4m3fnuz", "e5m2"],
  "kv_dtype": ["f16", "bf16", "e4m3fn", "e4m3fnuz", "e5m2"],
  "head_dim": {"max": 256, "multiple_of": 8},
  "head_dim_v": {"max": 256, "multiple_of": 8},
  "sink_dtype": "any", "mixed_indices": "any", "negative_scale": "any",
  "alignment": 8
}})";

}  // namespace attncheck::optimized
