// Launches attention. It reads shapes only, allocates no device memory and never waits, so a graph can
// capture it.
#include "optimized/attention/attention.h"

#include <algorithm>
#include <type_traits>

#include "optimized/attention/decode.h"
#include "optimized/attention/fp8_output.h"
#include "optimized/attention/general/general_attention.h"
#include "optimized/attention/prefill.h"
#include "optimized/common/contract.h"
#include "optimized/gpu/launch.h"

namespace attncheck::optimized {
namespace {

constexpr int kMostSplits = 64;
constexpr int kWorthSplitting = 256;  // keys: below this, a split's fixed costs outweigh its work

int narrow(int64_t value) { return static_cast<int>(value); }

// Blocks run in waves of `wave_blocks`. Returns the fewest splits whose waves are 85% full.
int64_t splits_to_fill(int64_t wave_blocks, int64_t blocks) {
  int64_t splits = std::max<int64_t>(wave_blocks / blocks, 1);
  while (blocks * splits * 100 < round_up(blocks * splits, wave_blocks) * 85) ++splits;
  return splits;
}

struct DecodeShape {
  SplitLimits limits;
  int64_t grid_splits;
  int64_t queries;  // the most in one request
  PartialStates partials;

  DecodeShape(const AttentionArgs& args, const Setup& setup, Workspace& workspace)
      : limits(args.num_splits, setup, args.batch() * args.kv_heads(), kResidentDecodeBlocks),
        grid_splits(std::clamp<int64_t>(ceil_div(key_capacity(args.paging), limits.least_keys), 1,
                                        limits.most_splits)),
        queries(decode_queries(narrow(args.group()))),
        partials(workspace, args, grid_splits == 1 ? 0 : std::min(args.tokens(), args.batch() * queries),
                 grid_splits) {}
};

// Calls `action` with a value of the operands' type and the padded head size.
template <class Action>
void with_instance(const AttentionArgs& args, Action action) {
  with_operand_type(args, [&](auto type) {
    if (widest_head(args) <= 64) {
      action(type, std::integral_constant<int, 64>());
    } else if (widest_head(args) <= 128) {
      action(type, std::integral_constant<int, 128>());
    } else {
      action(type, std::integral_constant<int, kMostWidth>());
    }
  });
}

void launch_prefill(const AttentionArgs& args, const Batch& batch, int least_queries, int parts,
                    int part_keys, void* stream) {
  with_instance(args, [&](auto type, auto width) {
    Prefill<decltype(type), decltype(width)::value> kernel{batch, Divisor(args.kv_heads()),
                                                           Divisor(least_queries), part_keys, 0};
    kernel.tiles = kernel.tiles_before(batch.requests, narrow(args.tokens()));
    gpu::launch(kernel, {kernel.tiles * args.kv_heads(), parts}, stream);
  });
}

// What an FP8 output is encoded from.
std::optional<Tensor> unrounded_output(const AttentionArgs& args, Workspace& workspace) {
  if (!is_fp8(args.out_dtype)) return std::nullopt;
  return workspace.take("the fp32 output", DType::f32, {args.tokens(), args.heads(), args.head_dim_v()});
}

void run_attention(const Call& call) {
  const auto args = AttentionArgs::read(call.inputs, call.params);
  if (args.batch() == 0 || args.tokens() == 0) return;
  Workspace workspace(call);
  const std::optional<Tensor> unrounded = unrounded_output(args, workspace);
  const States output{Rows(unrounded ? *unrounded : call.outputs.at("out")), output_lse(call)};
  if (needs_general_kernel(args)) {
    launch_general_attention(args, output, workspace, call);
  } else {
    launch_attention(args, output, workspace, call);
  }
  if (!unrounded) return;
  gpu::launch(EncodeOutput{output.out, ByteRows(call.outputs.at("out")), Indices(args.cu_seqlens_q),
                           Reals(args.out_scale), Fp8Encoder(args.out_dtype), narrow(args.batch()),
                           narrow(args.heads())},
              {args.tokens()}, call.stream);
}

int64_t attention_workspace_bytes(const Call& call) {
  const auto args = AttentionArgs::read(call.inputs, call.params);
  Workspace sizes;
  unrounded_output(args, sizes);
  return needs_general_kernel(args) ? general_workspace_bytes(args, *call.setup, sizes)
                                    : attention_workspace_bytes(args, *call.setup, sizes);
}

}  // namespace

SplitLimits::SplitLimits(int64_t num_splits, const Setup& setup, int64_t blocks, int resident) {
  const int64_t chosen =
      setup.batch_invariant
          ? kMostSplits
          : splits_to_fill(int64_t{resident} * setup.device.multiprocessors, std::max<int64_t>(blocks, 1));
  most_splits = narrow(std::min<int64_t>(num_splits > 0 ? num_splits : chosen, kMostSplits));
  least_keys = num_splits > 0 ? gpu::kTile : kWorthSplitting;
}

void launch_attention(const AttentionArgs& args, const States& output, Workspace workspace, const Call& call,
                      const Shard& shard) {
  Batch batch = batch_of(args, output);
  batch.shard = shard;
  // Only the prefill kernel sums a row in an order that follows from the row alone: tile after tile from key
  // 0. A tile that the row does not see changes none of its bits.
  if (call.setup->batch_invariant) {
    batch.fixed_tiles = args.window_left >= 0;
    launch_prefill(args, batch, 1, 1, kUnbounded, call.stream);
    return;
  }
  const DecodeShape shape(args, *call.setup, workspace);
  if (args.tokens() > shape.queries)
    launch_prefill(args, batch, narrow(shape.queries) + 1, 1, kUnbounded, call.stream);

  const Splitting splitting{shape.limits.most_splits, shape.limits.least_keys,
                            shape.partials.outs.shape[0] == args.tokens(), shape.partials.from(0)};
  const int64_t row_tiles = ceil_div(std::min(shape.queries, args.tokens()) * args.group(), gpu::kTile);
  with_instance(args, [&](auto type, auto width) {
    gpu::launch(Decode<decltype(type), decltype(width)::value>{batch, splitting, Divisor(row_tiles),
                                                               Divisor(args.kv_heads())},
                {args.batch() * row_tiles * args.kv_heads(), shape.grid_splits}, call.stream);
  });
  if (shape.grid_splits > 1)
    gpu::launch(MergeSplits{batch, splitting}, {args.batch(), args.kv_heads()}, call.stream);
}

int64_t attention_workspace_bytes(const AttentionArgs& args, const Setup& setup, Workspace workspace) {
  if (setup.batch_invariant) return workspace.bytes();
  const DecodeShape shape(args, setup, workspace);
  return workspace.bytes();
}

void launch_attention_parts(const AttentionArgs& args, const States& output, int parts, int part_keys,
                            const Call& call) {
  launch_prefill(args, batch_of(args, output), 1, parts, part_keys, call.stream);
}

Launcher attention_launcher() {
  return {"attention",
          merge_contracts({kAttentionKernelsContract, LogitTransforms::kContract,
                           R"({"supports": {"wide_descale": "any", "mask_stride": "any"}})",
                           EncodeOutput::kContract, kGeneralContract}),
          run_attention, attention_workspace_bytes};
}

}  // namespace attncheck::optimized
