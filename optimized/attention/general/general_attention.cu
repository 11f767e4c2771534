// Launches the general kernel: once for the requests with many queries, and once for the others. With
// `chosen`, one launch takes every query by itself.
#include "optimized/attention/general/general_attention.h"

#include <algorithm>
#include <bit>

#include "optimized/attention/general/general_block.h"
#include "optimized/gpu/launch.h"

namespace attncheck::optimized {
namespace {

constexpr int kResidentGeneralBlocks = gpu::kAsyncCopies ? 2 : 1;  // on an H100, and on AMD's cards
constexpr int64_t kMostMergedQueries = 64;                         // of a request, at one time

int warps_for(const AttentionArgs& args) { return general_warps(static_cast<int>(widest_head(args))); }

ChosenLists lists_of(const AttentionArgs& args) {
  return {args, key_capacity(args.paging), warps_for(args) * gpu::kTile};
}

// If the scales of a token's KV heads are neighbours, one head's fill only a few bytes of a sector. So a
// block takes as many heads as it can.
WarpRoles decode_roles(const AttentionArgs& args) {
  const int warp_bits = std::countr_zero(static_cast<unsigned>(warps_for(args)));
  const bool shares_sectors = args.kv_form().has_scales() && !args.heads_first && !args.chosen;
  const int head_bits =
      shares_sectors ? std::min(std::countr_zero(static_cast<uint64_t>(args.kv_heads())), warp_bits) : 0;
  return {head_bits, warp_bits - head_bits};
}

Schedule prefill_schedule(const AttentionArgs& args, int64_t least_queries) {
  Schedule schedule{.queries = Divisor(least_queries), .head_groups = Divisor(args.kv_heads())};
  schedule.tiles = schedule.tiles_before(static_cast<int>(args.group()), warps_for(args) * gpu::kTile,
                                         static_cast<int>(args.batch()), static_cast<int>(args.tokens()));
  return schedule;
}

// A split's partial states weigh more beside a narrow cache, so a single wave that is 75% full will do.
int useful_splits(const Setup& setup, int64_t blocks) {
  const int64_t wave = int64_t{kResidentGeneralBlocks} * setup.device.multiprocessors;
  const int64_t in_one_wave = wave / std::max<int64_t>(blocks, 1);
  const bool is_enough = 4 * in_one_wave * blocks >= 3 * wave;
  return SplitLimits(is_enough ? in_one_wave : 0, setup, blocks, kResidentGeneralBlocks).most_splits;
}

// Every split writes a state for each of its rows, so under `chosen`, where that is all rows, even a hint
// gets no more splits than are useful.
void split_keys(Schedule& schedule, const AttentionArgs& args, const Setup& setup, Workspace& workspace) {
  const int64_t blocks = (args.chosen ? schedule.tiles : args.batch()) * schedule.head_groups.value();
  const SplitLimits asked(args.num_splits, setup, blocks, kResidentGeneralBlocks);
  const bool follows_hint = args.num_splits > 0 && !args.chosen;
  const int most =
      follows_hint ? asked.most_splits : std::min(asked.most_splits, useful_splits(setup, blocks));
  const int64_t places = args.chosen ? lists_of(args).places : key_capacity(args.paging);
  schedule.least_keys = asked.least_keys;
  schedule.splits = static_cast<int>(std::clamp<int64_t>(ceil_div(places, asked.least_keys), 1, most));
  if (schedule.splits == 1) return;
  const int64_t tokens = std::min(args.tokens(), args.batch() * schedule.queries.value());
  schedule.packed = tokens == args.tokens();
  schedule.partials = PartialStates(workspace, args, tokens, schedule.splits).from(0);
}

// Of the launch whose blocks have 16 rows.
Schedule decode_schedule(const AttentionArgs& args, const Setup& setup, Workspace& workspace) {
  Schedule schedule{.tiling = args.chosen ? RowTiling::by_query : RowTiling::decode,
                    .roles = decode_roles(args)};
  schedule.queries = Divisor(args.chosen ? args.tokens() : decode_queries(static_cast<int>(args.group())));
  const int64_t packed_queries = args.chosen ? 1 : std::min<int64_t>(schedule.queries.value(), args.tokens());
  schedule.row_tiles = Divisor(ceil_div(packed_queries * args.group(), gpu::kTile));
  schedule.head_groups = Divisor(args.kv_heads() >> schedule.roles.head_bits);
  schedule.tiles = (args.chosen ? args.tokens() : args.batch()) * schedule.row_tiles.value();
  if (!setup.batch_invariant) split_keys(schedule, args, setup, workspace);
  return schedule;
}

void launch_scheduled(const AttentionArgs& args, const States& output, const Schedule& schedule,
                      void* stream) {
  const GeneralCall call{batch_of_queries(args, output),
                         {StoredCache(args.key_cache()), StoredCache(args.value_cache())},
                         PositionRules(args),
                         PairRules(args),
                         lists_of(args),
                         schedule};
  const gpu::Grid grid{schedule.tiles * schedule.head_groups.value(), schedule.splits};
  with_operand_type(args, [&](auto type) {
    if (widest_head(args) <= 128) {
      gpu::launch(GeneralAttention<decltype(type), 128>{call}, grid, stream);
    } else {
      gpu::launch(GeneralAttention<decltype(type), kMostWidth>{call}, grid, stream);
    }
  });
  if (schedule.splits == 1) return;
  const int64_t queries = std::min<int64_t>({schedule.queries.value(), args.tokens(), kMostMergedQueries});
  gpu::launch(MergeGeneralSplits{call.batch, schedule, static_cast<int>(queries)},
              {args.batch(), args.kv_heads(), queries}, stream);
}

}  // namespace

bool needs_general_kernel(const AttentionArgs& args) {
  return args.caches || args.chosen || args.bias || args.has_head_mask() || args.chunk > 0 || args.spans;
}

void launch_general_attention(const AttentionArgs& args, const States& output, Workspace workspace,
                              const Call& call) {
  // A row's sums follow from that row alone if its keys are not split, and it always goes to the same launch.
  if (call.setup->batch_invariant && !args.chosen) {
    launch_scheduled(args, output, prefill_schedule(args, 1), call.stream);
    return;
  }
  const Schedule decode = decode_schedule(args, *call.setup, workspace);
  if (args.tokens() > decode.queries.value())
    launch_scheduled(args, output, prefill_schedule(args, decode.queries.value() + 1), call.stream);
  launch_scheduled(args, output, decode, call.stream);
}

int64_t general_workspace_bytes(const AttentionArgs& args, const Setup& setup, Workspace workspace) {
  decode_schedule(args, setup, workspace);
  return workspace.bytes();
}

}  // namespace attncheck::optimized
