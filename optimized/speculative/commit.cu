#include "core/speculative/commit.h"

#include "optimized/common/copy_rows.h"
#include "optimized/common/written_table.h"
#include "optimized/gpu/block.h"

namespace attncheck::optimized {
namespace {

// A block for each request. Every depth on the path says whether the output ends there, and the first wins.
struct Commit {
  static constexpr const char* kName = "commit";
  static constexpr int kThreads = 64;
  static constexpr int kSharedBytes = gpu::kBlockScratchBytes<kThreads>;

  Indices accept_index;
  Indices predict;
  Indices cache_loc;
  Indices seq_lens;
  Indices stop_tokens;
  Indices tokens_left;
  Written<int32_t> tokens;
  Written<int32_t> accept_length;
  Written<uint8_t> finished;
  Written<int32_t> new_seq_lens;
  Written<int32_t> source_slots;
  Written<int32_t> kept_slots;
  Written<uint8_t> free_mask;
  int path_length;
  int nodes;
  int stops;
  int page_size;

  GPU_DEVICE bool meets_limit(int request, int depth, int token) const {
    bool met = tokens_left.present && depth + 1 >= tokens_left(request);
    for (int i = 0; i < stops; ++i) met = met || stop_tokens(i) == token;
    return met;
  }

  // Twice the number of tokens emitted, plus one if the path ran out before a limit was met.
  GPU_DEVICE int find_end(int request) const {
    int end = 2 * path_length + 1;
    for (int depth = gpu::thread_id(); depth < path_length; depth += kThreads) {
      const int node = accept_index(request, depth);
      if (node < 0) {
        end = gpu::min(end, 2 * depth + 1);
      } else if (meets_limit(request, depth, predict(node))) {
        end = gpu::min(end, 2 * (depth + 1));
      }
    }
    return gpu::reduce_block<kThreads>(end, gpu::Min{}, gpu::shared_memory<int>());
  }

  GPU_DEVICE bool is_released(int request, int node, int length, int emitted) const {
    if (page_size > 1) return (length + node) / page_size > (length + emitted - 1) / page_size;
    for (int depth = 0; depth < emitted; ++depth) {
      if (accept_index(request, depth) == request * nodes + node) return false;
    }
    return true;
  }

  GPU_DEVICE void operator()() const {
    const int request = gpu::block_x();
    const int end = find_end(request);
    const int emitted = end / 2;
    const int length = seq_lens(request);
    if (gpu::thread_id() == 0) {
      accept_length.put(emitted - 1, request);
      finished.put(end % 2 == 0, request);
      new_seq_lens.put(length + emitted, request);
    }
    for (int depth = gpu::thread_id(); depth < path_length; depth += kThreads) {
      const bool emits = depth < emitted;
      const int node = accept_index(request, depth);
      tokens.put(emits ? predict(node) : -1, request, depth);
      source_slots.put(emits ? cache_loc(node) : -1, request, depth);
      kept_slots.put(emits ? cache_loc(page_size > 1 ? request * nodes + depth : node) : -1, request, depth);
    }
    for (int node = gpu::thread_id(); node < nodes; node += kThreads)
      free_mask.put(is_released(request, node, length, emitted), request, node);
  }
};

void run_commit(const Call& call) {
  const auto args = CommitArgs::read(call.inputs, call.params);
  const Commit kernel{Indices(args.accept_index),
                      Indices(args.predict),
                      Indices(args.cache_loc),
                      Indices(args.seq_lens),
                      Indices(args.stop_tokens),
                      Indices(args.tokens_left),
                      {call, "tokens"},
                      {call, "accept_length"},
                      {call, "finished"},
                      {call, "new_seq_lens"},
                      {call, "source_slots"},
                      {call, "kept_slots"},
                      {call, "free_mask"},
                      static_cast<int>(args.steps() + 1),
                      static_cast<int>(args.nodes()),
                      static_cast<int>(args.stop_tokens ? args.stop_tokens->shape[0] : 0),
                      static_cast<int>(args.page_size)};
  gpu::launch(kernel, {args.batch()}, call.stream);
}

// Rows go out to the workspace in one launch and back in another, so all reads come before any write. A row
// that stays where it is takes part in neither: no other move may write to it.
struct MoveKv {
  static constexpr const char* kName = "move_kv";

  RawRows cache;
  Indices source_slots;
  Indices kept_slots;
  int moves;  // in a list
  bool returning;

  GPU_DEVICE Move operator()(int64_t row, bool /*is_first_unit*/) const {
    const int list = static_cast<int>(row) / moves;
    const int source = source_slots(list, static_cast<int>(row) % moves);
    const int kept = kept_slots(list, static_cast<int>(row) % moves);
    if (source == kept) return {Move::kNone, Move::kNone};
    return returning ? Move{row * cache.bytes, cache.offset(kept)}
                     : Move{cache.offset(source), row * cache.bytes};
  }
};

int64_t move_workspace_bytes(const Call& call) {
  const auto args = MoveKvArgs::read(call.inputs, call.params);
  return args.source_slots.numel() * RawRows(args.cache).bytes;
}

void run_move(const Call& call) {
  const auto args = MoveKvArgs::read(call.inputs, call.params);
  const int64_t rows = args.source_slots.numel();
  MoveKv route{RawRows(args.cache), Indices(args.source_slots), Indices(args.kept_slots),
               static_cast<int>(args.source_slots.shape[1]), false};
  const RawRows held(call.workspace.reshaped({rows, route.cache.bytes}));
  copy_rows(route, route.cache, held, rows, call.stream);
  route.returning = true;
  copy_rows(route, held, route.cache, rows, call.stream);
}

}  // namespace

Launcher commit_launcher() { return {"commit", R"({"supports": {"mixed_indices": "any"}})", run_commit}; }

Launcher move_kv_launcher() {
  return {"move_kv", R"({"supports": {"mixed_indices": "any"}})", run_move, move_workspace_bytes};
}

}  // namespace attncheck::optimized
