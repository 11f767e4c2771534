// The whole batch's queries go over the shared prefix as one request, so a tile of its keys serves a block of
// packed rows, whichever requests they come from. The rest is attention as usual, and a merge.
#include "core/attention/cascade_attention.h"

#include <algorithm>

#include "optimized/attention/attention.h"
#include "optimized/common/contract.h"
#include "optimized/gpu/launch.h"

namespace attncheck::optimized {
namespace {

// Of the prefix, in the batch-invariant mode: few, since a large batch cannot lower their number.
constexpr int kMostInvariantParts = 4;

// The lengths of both passes, with a thread for each request.
struct CascadeLengths {
  static constexpr const char* kName = "cascade_lengths";
  static constexpr int kThreads = 128;
  static constexpr int kSharedBytes = 0;

  Indices cu_seqlens_q;
  Indices seq_lens;
  gpu::Global<int32_t> prefix_offsets;  // [2]
  gpu::Global<int32_t> prefix_lens;     // [1]
  gpu::Global<int32_t> suffix_lens;     // [B]
  int requests;
  int common_prefix_len;

  GPU_DEVICE void operator()() const {
    const int request = gpu::block_x() * kThreads + gpu::thread_id();
    if (request < requests) suffix_lens.store(request, seq_lens(request) - common_prefix_len);
    if (request > 0) return;
    prefix_offsets.store(0, 0);
    prefix_offsets.store(1, cu_seqlens_q(requests));
    prefix_lens.store(0, common_prefix_len);
  }
};

// Each part adds a state to every row, so even a hint gets no more of them than fill the device.
int64_t keys_per_part(const CascadeArgs& args, const Setup& setup) {
  const AttentionArgs& whole = args.whole;
  const int rows = prefill_rows(std::max(whole.head_dim(), whole.head_dim_v()));
  const int64_t blocks = ceil_div(whole.tokens() * whole.group(), rows) * whole.kv_heads();
  const SplitLimits asked(whole.num_splits, setup, blocks, kResidentPrefillBlocks);
  const int useful = setup.batch_invariant
                         ? kMostInvariantParts
                         : SplitLimits(0, setup, blocks, kResidentPrefillBlocks).most_splits;
  const int64_t even = ceil_div(args.common_prefix_len, std::min(asked.most_splits, useful));
  return std::max<int64_t>(round_up(even, gpu::kTile), asked.least_keys);
}

struct Passes {
  AttentionArgs prefix;
  AttentionArgs suffix;  // has the sinks
  int part_keys;
  int parts;
  PartialStates states;  // the suffix's, then those of the prefix's parts

  Passes(const CascadeArgs& args, const Setup& setup, Workspace& workspace)
      : prefix(args.whole),
        suffix(args.whole),
        part_keys(static_cast<int>(keys_per_part(args, setup))),
        parts(static_cast<int>(ceil_div(args.common_prefix_len, part_keys))),
        states(workspace, args.whole, args.whole.tokens(), 1 + parts) {
    prefix.causal = false;
    prefix.sinks.reset();
    prefix.paging.batch = 1;
    prefix.cu_seqlens_q = workspace.take("the prefix's cu_seqlens_q", DType::i32, {2});
    prefix.paging.lengths = workspace.take("the prefix's seq_lens", DType::i32, {1});
    const int64_t width = suffix.paging.table.shape[1];
    suffix.paging.table = suffix.paging.table.slice(1, std::min(args.prefix_pages(), width), width);
    suffix.paging.lengths = workspace.take("the suffixes' seq_lens", DType::i32, {suffix.batch()});
  }
};

void run_cascade_attention(const Call& call) {
  const auto args = CascadeArgs::read(call.inputs, call.params);
  const AttentionArgs& whole = args.whole;
  if (whole.batch() == 0 || whole.tokens() == 0) return;
  Workspace workspace(call);
  const Passes passes(args, *call.setup, workspace);
  gpu::launch(CascadeLengths{Indices(whole.cu_seqlens_q), Indices(whole.paging.lengths),
                             global_view<int32_t>(passes.prefix.cu_seqlens_q),
                             global_view<int32_t>(passes.prefix.paging.lengths),
                             global_view<int32_t>(passes.suffix.paging.lengths),
                             static_cast<int>(whole.batch()), static_cast<int>(args.common_prefix_len)},
              {ceil_div(whole.batch(), CascadeLengths::kThreads)}, call.stream);
  launch_attention_parts(passes.prefix, passes.states.from(1), passes.parts, passes.part_keys, call);
  launch_attention(passes.suffix, passes.states.from(0), workspace, call);
  launch_merge(passes.states, whole.cu_seqlens_q, call);
}

int64_t cascade_attention_workspace_bytes(const Call& call) {
  Workspace sizes;
  const Passes passes(CascadeArgs::read(call.inputs, call.params), *call.setup, sizes);
  return attention_workspace_bytes(passes.suffix, *call.setup, sizes);
}

}  // namespace

Launcher cascade_attention_launcher() {
  const char* own = R"({"supports": {"wide_descale": "any"}, "arithmetic": {"states": "f32"}})";
  return {"cascade_attention", merge_contracts({kAttentionKernelsContract, own}), run_cascade_attention,
          cascade_attention_workspace_bytes};
}

}  // namespace attncheck::optimized
