// Absorbed MLA, as a persistent kernel. The planner cuts the batch into parts and deals them out, each worker
// runs through its own, and a third kernel merges the tiles that were cut.
#include <algorithm>

#include "core/mla/mla.h"
#include "optimized/attention/split_plan.h"
#include "optimized/common/workspace.h"
#include "optimized/gpu/launch.h"
#include "optimized/mla/latent_block.h"

namespace attncheck::optimized {
namespace {

constexpr int kMostSplits = 64;
constexpr int64_t kHintedFloats = int64_t{1} << 26;  // the most partial outputs that num_splits can ask for
constexpr int kGranule = 2 * kLatentKeys;
// Of each channel in a worker's keys. At 16 heads, the 50 KiB of queries and partial sums that a part reads
// are then under a tenth of its entries.
constexpr int kLeastShareBytes = 1024;

// The partial state of a tile's query i, in row r of the plan, is token r * q_tile + i of `partials`.
struct Parts {
  SplitPlan plan;
  States partials;  // a state further on is the same query in the next row
  int q_tile;
};

#ifdef GPU_NVIDIA
// Said on the device, so that the compiler drops their code and their registers.
GPU_DEVICE Batch without_other_features(Batch batch) {
  batch.positions.present = false;
  batch.transforms = {};
  batch.shard.context_lens.present = false;
  return batch;
}
#else
// Here the copy would take more scalar registers than there are.
GPU_DEVICE const Batch& without_other_features(const Batch& batch) { return batch; }
const Batch& without_other_features(Batch&& batch) = delete;
#endif

// Grid: (a block's share of a tile's rows, worker). Neighbouring blocks read the same entries, so they meet
// in the L2 cache.
template <class T>
struct MlaDecode {
  using Block = LatentBlock<T, Sequence>;
  static constexpr const char* kName = "mla_decode";
  static constexpr int kThreads = Block::kThreads;
  static constexpr int kSharedBytes = Block::kSharedBytes;

  Batch batch;
  Rows q_rope;
  Parts parts;
  LatentTeams teams;

  GPU_DEVICE void operator()() const {
    const int end = parts.plan.work_indptr(gpu::block_y() + 1);
    for (int row = parts.plan.work_indptr(gpu::block_y()); row < end; ++row)
      gpu::reload_args(*this).run_part(row, parts.plan.row(row));
  }

  GPU_DEVICE void run_part(int row, const Work& work) const {
    const int64_t first_row = int64_t{work.q_begin} * batch.group + gpu::block_x() * teams.rows();
    const int64_t end_row = gpu::min(first_row + teams.rows(), int64_t{work.q_end} * batch.group);
    const Batch& plain = without_other_features(batch);
    Sequence sequence(plain, work.request);
    sequence.find_mask();
    const BlockRows<Sequence> rows(plain, sequence, 0, first_row, end_row);
    Block block(batch, q_rope, rows);
    const Span keys{work.kv_begin, gpu::min(work.kv_end, sequence.keys_seen_by_any(rows.tokens()).end)};
    block.attend(
        keys, EntryStager<T>(batch.k, teams),
        [&](int key) { return sequence.locate(batch.k, key, 0, rows.tokens()); },
        [&](LatentScores& scores, int warp_row, int first, uint32_t /*loaded*/) {
          rows.apply_mask_and_bias(scores, warp_row, first, keys.end);
        });
    const bool whole = parts.plan.tile_rows(sequence.first_token + work.q_begin, 1) == 1;
    const States& states = whole ? batch.output : parts.partials;
    block.write(
        {states, whole ? sequence.first_token : int64_t{row} * parts.q_tile - work.q_begin, 0, false});
  }
};

// Grid: (row of the plan, a thread for each four of a tile's outputs). The first row of a tile that was cut
// merges it.
struct MergeParts {
  static constexpr const char* kName = "mla_merge_parts";
  static constexpr int kThreads = 256;
  static constexpr int kChannels = 4;
  static constexpr int kSharedBytes = 0;

  Batch batch;
  Parts parts;
  int workers;

  GPU_DEVICE void operator()() const {
    const int row = gpu::block_x();
    if (row >= parts.plan.work_indptr(workers)) return;
    const Work work = parts.plan.row(row);
    const int token = batch.cu_seqlens_q(work.request) + work.q_begin;
    const int count = parts.plan.tile_rows(token, 1);
    if (count == 1 || parts.plan.tile_rows(token, 0) != row) return;
    const int chunks = batch.output.out.width / kChannels;
    const int i = gpu::block_y() * kThreads + gpu::thread_id();
    const int query = i / chunks / batch.group;
    if (query >= work.q_end - work.q_begin) return;
    merge_chunk<kChannels>(parts.partials, int64_t{row} * parts.q_tile + query, count, batch.output,
                           token + query, i / chunks % batch.group, i % chunks * kChannels);
  }
};

// The queries that a request is likely to have. The batch-invariant mode cannot ask the batch.
int64_t usual_queries(const AttentionArgs& a, const Setup& setup) {
  return setup.batch_invariant ? 1
                               : std::max<int64_t>(1, ceil_div(a.tokens(), std::max<int64_t>(a.batch(), 1)));
}

LatentTeams teams_for(const AttentionArgs& a, const Setup& setup) {
  return LatentTeams::for_rows(usual_queries(a, setup) * a.heads());
}

// A tile is as many queries as fit in one block, or one query in several blocks.
int64_t blocks_per_tile(const AttentionArgs& a) { return ceil_div(a.heads(), kLatentRows); }

// As many as the device holds. With one block to a tile, memory sets the pace, and three quarters of them
// keep it busy: then a multiple of the batch is better, since it cuts requests of one length into the fewest
// parts.
int64_t workers_for(const AttentionArgs& a, const Setup& setup) {
  const int64_t most =
      int64_t{setup.device.multiprocessors} * teams_for(a, setup).resident_blocks() / blocks_per_tile(a);
  const int64_t multiple = most - most % std::max<int64_t>(a.batch(), 1);
  return blocks_per_tile(a) == 1 && 4 * multiple >= 3 * most ? multiple : most;
}

// Left to itself the planner balances the batch. Under a hint it cuts each tile by its own length. The
// batch-invariant mode cuts none, since a tile's length depends on the other queries in it.
PlanRules rules_for(const AttentionArgs& a, const Setup& setup) {
  PlanRules rules{.q_tile = static_cast<int>(std::max<int64_t>(1, teams_for(a, setup).rows() / a.heads())),
                  .kv_granularity = kGranule,
                  .causal = a.causal && !a.custom_mask};
  rules.window_left = static_cast<int>(std::min<int64_t>(a.window_left, kUnbounded));
  int64_t splits = kMostSplits;
  if (setup.batch_invariant) {
    splits = 1;
  } else if (a.num_splits > 0) {
    splits = std::min(splits, a.num_splits);
    const int64_t floats = std::max<int64_t>(a.tokens(), 1) * rules.q_tile * a.heads() * a.head_dim_v();
    splits = std::clamp<int64_t>(kHintedFloats / floats, 1, splits);
    rules.kv_granularity = rules.invariant_keys = gpu::kTile;
  } else {
    const int64_t height = std::min<int64_t>(rules.q_tile, usual_queries(a, setup));
    rules.least_share = static_cast<int>(height * kLeastShareBytes / size_of(a.k.dtype) / kGranule);
  }
  const int64_t most_keys = a.paging.table.shape.back() * a.paging.page_size;
  rules.max_splits =
      static_cast<int>(std::clamp<int64_t>(ceil_div(most_keys, rules.kv_granularity), 1, splits));
  const int64_t workers = workers_for(a, setup);
  rules.workers = static_cast<int>(std::max<int64_t>(1, std::min(workers, a.tokens() * rules.max_splits)));
  return rules;
}

struct DecodeScratch {
  PlanRules rules;
  PlanSpace space;
  Tensor outs;  // [rows*q_tile,H,C]
  Tensor lses;  // [rows*q_tile,H]

  DecodeScratch(const AttentionArgs& a, const Setup& setup, Workspace& workspace)
      : rules(rules_for(a, setup)), space(workspace, rules, a.tokens(), a.batch()) {
    const int64_t tokens = rules.max_splits == 1 ? 0 : space.rows() * rules.q_tile;
    outs = workspace.take("the partial outputs", DType::f32, {tokens, a.heads(), a.head_dim_v()});
    lses = workspace.take("the partial LSEs", DType::f32, {tokens, a.heads()});
  }

  Parts parts() const {
    States partials{Rows(outs), Table<float>(lses)};
    partials.out.strides[2] = partials.out.strides[0] * rules.q_tile;
    partials.lse.strides[2] = partials.lse.strides[0] * rules.q_tile;
    return {space.plan(), partials, rules.q_tile};
  }
};

void run_mla_decode(const Call& call) {
  const auto args = MlaArgs::read_decode(call.inputs, call.params);
  const AttentionArgs& a = args.attention;
  expect_latent_sizes(a.q.dtype, args.latent_dim(), args.rope_dim());
  if (a.batch() == 0 || a.tokens() == 0) return;
  Workspace workspace(call);
  const DecodeScratch scratch(a, *call.setup, workspace);
  const Parts parts = scratch.parts();
  Batch batch = batch_of(a, call);
  // A part starts at a granule, wherever the window does. The keys between the two may hold NaN.
  batch.fixed_tiles = a.window_left >= 0;
  const Rows q_rope = args.q_rope ? Rows(*args.q_rope) : Rows();

  launch_planner(a.cu_seqlens_q, a.paging, scratch.rules, parts.plan, call.stream);
  const LatentTeams teams = teams_for(a, *call.setup);
  const gpu::Grid grid{blocks_per_tile(a), scratch.rules.workers};
  if (a.q.dtype == DType::f16) {
    gpu::launch(MlaDecode<gpu::F16>{batch, q_rope, parts, teams}, grid, call.stream, teams.size());
  } else {
    gpu::launch(MlaDecode<gpu::BF16>{batch, q_rope, parts, teams}, grid, call.stream, teams.size());
  }
  if (scratch.rules.max_splits == 1) return;
  const int64_t chunks = parts.q_tile * a.heads() * a.head_dim_v() / MergeParts::kChannels;
  gpu::launch(MergeParts{batch, parts, scratch.rules.workers},
              {scratch.space.rows(), ceil_div(chunks, MergeParts::kThreads)}, call.stream);
}

int64_t mla_decode_workspace_bytes(const Call& call) {
  Workspace workspace;
  const DecodeScratch scratch(MlaArgs::read_decode(call.inputs, call.params).attention, *call.setup,
                              workspace);
  return workspace.bytes();
}

}  // namespace

Launcher mla_decode_launcher() {
  return {"mla_decode", R"({"supports": {
    "dtype": ["f16", "bf16", "e4m3fn", "e4m3fnuz", "e5m2"],
    "kv_dtype": ["f16", "bf16", "e4m3fn", "e4m3fnuz", "e5m2"],
    "latent_dim": {"max": 512, "multiple_of": 16}, "rope_dim": {"max": 64, "multiple_of": 8},
    "mixed_indices": "any", "wide_descale": "any", "negative_scale": "any", "window_left": "any",
    "alignment": 8
  }})",
          run_mla_decode, mla_decode_workspace_bytes};
}

}  // namespace attncheck::optimized
