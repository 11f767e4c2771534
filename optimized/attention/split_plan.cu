// All tiles are laid end to end, each as long as its queries times its granules of keys, and every worker
// takes an equal share of that line. One block plans the batch, with a thread for each request.
#include "optimized/attention/split_plan.h"

#include <algorithm>

#include "core/attention/split_plan.h"
#include "optimized/attention/batch.h"
#include "optimized/gpu/block.h"
#include "optimized/gpu/launch.h"

namespace attncheck::optimized {
namespace {

constexpr int kInvariantKeys = 256;

struct Tile {
  Span queries;
  int first_key;  // at the start of a granule
  int keys;       // that it sees from there on, rounded up to a granule or to the request's end
  int granules;   // at least 1: a tile that sees nothing still has outputs to write

  GPU_DEVICE Tile(const Sequence& sequence, const PlanRules& rules, int first_query)
      : queries{first_query, gpu::min(first_query + rules.q_tile, sequence.queries)} {
    const Span span = sequence.keys_seen_by_any(queries);
    first_key = span.begin - span.begin % rules.kv_granularity;
    const int seen = gpu::ceil_div(span.end - first_key, rules.kv_granularity);
    keys = gpu::min(seen * rules.kv_granularity, sequence.keys - first_key);
    granules = gpu::max(seen, 1);
  }

  GPU_DEVICE int64_t height() const { return queries.end - queries.begin; }
  GPU_DEVICE int64_t length() const { return height() * granules; }
};

// A tile is cut where shares meet. If that would give too many parts, they are made equal instead.
class Cuts {
 public:
  int parts;

  GPU_DEVICE Cuts(const Tile& tile, const PlanRules& rules, int64_t start, int64_t share)
      : tile_(tile), start_(start), share_(share) {
    const int64_t wanted = rules.invariant_keys > 0
                               ? gpu::max(1, gpu::ceil_div(tile.keys, rules.invariant_keys))
                               : (start + tile.length() - tile.height()) / share - start / share + 1;
    const int64_t most = gpu::min(tile.granules, rules.max_splits);
    parts = static_cast<int>(gpu::min(wanted, most));
    equal_ = rules.invariant_keys > 0 || wanted > most || parts == tile.granules;
  }

  GPU_DEVICE int first_granule(int part) const {
    if (equal_ || part == 0 || part == parts) return static_cast<int>(int64_t{part} * tile_.granules / parts);
    return static_cast<int>(gpu::ceil_div((start_ / share_ + part) * share_ - start_, tile_.height()));
  }

  // A part goes to the worker whose share holds its middle granule.
  GPU_DEVICE int64_t worker(int part) const {
    return (start_ + (first_granule(part) + first_granule(part + 1) - 1) / 2 * tile_.height()) / share_;
  }

 private:
  const Tile& tile_;
  int64_t start_;
  int64_t share_;
  bool equal_;
};

struct PlanSplits {
  static constexpr const char* kName = "split_plan";
  static constexpr int kThreads = 128;
  static constexpr int kSharedBytes = gpu::kBlockScratchBytes<kThreads>;

  Batch batch;
  PlanRules rules;
  SplitPlan plan;

  GPU_DEVICE void operator()() const {
    const auto scratch = gpu::shared_memory<int64_t>();
    int64_t total = 0;
    for (int b = gpu::thread_id(); b < batch.requests; b += kThreads) total += length_of(b);
    total = gpu::reduce_block<kThreads>(total, gpu::Sum{}, scratch);
    const int64_t share = gpu::max<int64_t>(rules.least_share, gpu::ceil_div<int64_t>(total, rules.workers));

    int64_t line = 0;
    int rows = 0;
    for (int first = 0; first < batch.requests; first += kThreads) {
      const int request = first + gpu::thread_id();
      const auto lengths = gpu::scan_block<kThreads>(length_of(request), int64_t{0}, gpu::Sum{}, scratch);
      const int64_t start = line + lengths.exclusive;
      const auto counts = gpu::scan_block<kThreads>(parts_of(request, start, share), 0, gpu::Sum{}, scratch);
      if (request < batch.requests) write_request(request, start, share, rows + counts.exclusive);
      line += lengths.total;
      rows += counts.total;
    }
    if (gpu::thread_id() == 0) begin_worker(0, 0);
    for (int64_t idle = total / share + 1 + gpu::thread_id(); idle <= rules.workers; idle += kThreads)
      begin_worker(idle, rows);
  }

  GPU_DEVICE int64_t length_of(int request) const {
    if (request >= batch.requests) return 0;
    const Sequence sequence(batch, request);
    int64_t length = 0;
    for (int i = 0; i < sequence.queries; i += rules.q_tile) length += Tile(sequence, rules, i).length();
    return length;
  }

  GPU_DEVICE int parts_of(int request, int64_t start, int64_t share) const {
    if (request >= batch.requests) return 0;
    const Sequence sequence(batch, request);
    int parts = 0;
    for (int i = 0; i < sequence.queries; i += rules.q_tile) {
      const Tile tile(sequence, rules, i);
      parts += Cuts(tile, rules, start, share).parts;
      start += tile.length();
    }
    return parts;
  }

  // A request also says where those workers begin whose shares start inside it or at its end.
  GPU_DEVICE void write_request(int request, int64_t start, int64_t share, int row) const {
    const Sequence sequence(batch, request);
    int64_t worker = start / share + 1;
    for (int i = 0; i < sequence.queries; i += rules.q_tile) {
      const Tile tile(sequence, rules, i);
      const Cuts cuts(tile, rules, start, share);
      if (plan.tile_rows.present) {
        put(plan.tile_rows, sequence.first_token + i, 0, row);
        put(plan.tile_rows, sequence.first_token + i, 1, cuts.parts);
      }
      for (int part = 0; part < cuts.parts; ++part, ++row) {
        for (const int64_t owner = cuts.worker(part); worker <= owner; ++worker) begin_worker(worker, row);
        put(plan.work, row, 0, request);
        put(plan.work, row, 1, tile.queries.begin);
        put(plan.work, row, 2, tile.queries.end);
        put(plan.work, row, 3, tile.first_key + cuts.first_granule(part) * rules.kv_granularity);
        put(plan.work, row, 4,
            tile.first_key + gpu::min(cuts.first_granule(part + 1) * rules.kv_granularity, tile.keys));
      }
      start += tile.length();
    }
    for (; worker * share <= start; ++worker) begin_worker(worker, row);
  }

  GPU_DEVICE void begin_worker(int64_t worker, int row) const { put(plan.work_indptr, worker, 0, row); }

  static GPU_DEVICE void put(const Table<int32_t>& table, int64_t row, int column, int32_t value) {
    table.data.store(table.offset(row, column), value);
  }
};

void run_split_plan(const Call& call) {
  const auto args = SplitPlanArgs::read(call.inputs, call.params);
  const PlanRules rules{static_cast<int>(args.workers),
                        static_cast<int>(args.q_tile),
                        static_cast<int>(args.kv_granularity),
                        static_cast<int>(args.max_splits),
                        args.causal,
                        call.setup->batch_invariant ? kInvariantKeys : 0};
  launch_planner(args.cu_seqlens_q,
                 {.form = KeyForm::block_table, .batch = args.batch(), .lengths = args.seq_lens}, rules,
                 {Table<int32_t>(call.outputs.at("work_indptr")), Table<int32_t>(call.outputs.at("work"))},
                 call.stream);
}

}  // namespace

PlanSpace::PlanSpace(Workspace& workspace, const PlanRules& rules, int64_t tokens, int64_t requests) {
  const int64_t tiles = std::min(tokens, tokens / rules.q_tile + requests);
  int64_t most = tiles * rules.max_splits;
  if (rules.invariant_keys == 0)  // each cut between two shares adds at most one row
    most = std::min(most, tiles + rules.workers - 1);
  work_indptr = workspace.take("work_indptr", DType::i32, {rules.workers + 1});
  work = workspace.take("work", DType::i32, {most, kWorkColumns});
  tile_rows = workspace.take("tile_rows", DType::i32, {tokens, 2});
}

void launch_planner(const Tensor& cu_seqlens_q, const Paging& paging, const PlanRules& rules,
                    const SplitPlan& plan, void* stream) {
  Batch batch;
  batch.cu_seqlens_q = Indices(cu_seqlens_q);
  batch.set_paging(paging);
  batch.window_right = rules.causal ? 0 : kUnbounded;
  if (rules.window_left >= 0) batch.window_left = rules.window_left;
  gpu::launch(PlanSplits{batch, rules, plan}, {}, stream);
}

Launcher split_plan_launcher() {
  return {"split_plan", R"({"supports": {"mixed_indices": "any"}})", run_split_plan};
}

}  // namespace attncheck::optimized
