// Both operations are one pair of kernels: a scan of the lists' lengths, then a gather. A list is a request's
// prefix followed by a branch's draft tokens; `kv_indices` has one step, one branch and no draft tokens.
#include "core/cache/kv_indices.h"

#include <algorithm>

#include "optimized/common/written_table.h"
#include "optimized/gpu/block.h"
#include "optimized/gpu/launch.h"

namespace attncheck::optimized {
namespace {

struct Lists {
  Indices req_to_token;
  Indices req_pool_indices;
  Indices seq_lens;
  Indices starts;
  Written<int32_t> indptr;   // [steps,lists+1]
  Written<int32_t> indices;  // [steps,slots]
  int count;                 // in each step
  int branches = 1;
  int draft_steps = 0;
  int page_size = 1;

  GPU_DEVICE int draft_tokens(int step) const { return gpu::min(step + 1, draft_steps); }
};

// A block for each step.
struct CountSlots {
  static constexpr const char* kName = "count_slots";
  static constexpr int kThreads = 128;
  static constexpr int kSharedBytes = gpu::kBlockScratchBytes<kThreads>;

  Lists lists;

  GPU_DEVICE void operator()() const {
    const int step = gpu::block_x();
    int before = 0;
    for (int64_t first = 0; first <= lists.count; first += kThreads) {
      const int64_t list = first + gpu::thread_id();
      const int length =
          list < lists.count ? lists.seq_lens(list / lists.branches) + lists.draft_tokens(step) : 0;
      const gpu::Scan<int> scan = gpu::scan_block<kThreads>(length, 0, gpu::Sum{}, gpu::shared_memory<int>());
      if (list <= lists.count) lists.indptr.put(before + scan.exclusive, step, list);
      before += scan.total;
    }
  }
};

// Block (list, step, part) takes every `parts`-th run of kThreads slots.
struct GatherSlots {
  static constexpr const char* kName = "gather_slots";
  static constexpr int kThreads = 128;
  static constexpr int kSharedBytes = 0;

  Lists lists;
  int parts;

  // The column of a branch's first draft token. Each branch has whole pages, with room for the prefix's tail.
  GPU_DEVICE int branch_column(int length, int branch) const {
    const int pages = gpu::ceil_div(length % lists.page_size + lists.draft_steps, lists.page_size);
    return length + branch * pages * lists.page_size;
  }

  GPU_DEVICE void operator()() const {
    const int list = gpu::block_x();
    const int step = gpu::block_y();
    const int request = list / lists.branches;
    const int length = lists.seq_lens(request);
    const int drafts = lists.draft_tokens(step);
    const int unused = lists.draft_steps - drafts;  // this list's share of the row's padding
    const int first = gpu::block_z() * kThreads + gpu::thread_id();
    if (first >= length + lists.draft_steps) return;

    const int row = lists.req_pool_indices(request);
    const int start = lists.starts.present ? lists.starts(request) : 0;
    const int branch = branch_column(length, list % lists.branches);
    const int64_t begin = lists.indptr(step, list);
    for (int i = first; i < length + drafts; i += parts * kThreads)
      lists.indices.put(lists.req_to_token(row, i < length ? start + i : branch + i - length), step,
                        begin + i);
    for (int i = first; i < unused; i += parts * kThreads)
      lists.indices.put(-1, step, lists.indptr(step, lists.count) + int64_t{list} * unused + i);
  }
};

Lists lists_of(const RequestTable& table, const Call& call, int64_t branches) {
  const auto by_step = [&](const char* name) {
    const Tensor& output = call.outputs.at(name);
    return Written<int32_t>(output.rank() == 1 ? output.unsqueezed(0) : output);
  };
  return {Indices(table.req_to_token),
          Indices(table.req_pool_indices),
          Indices(table.seq_lens),
          {},
          by_step("kv_indptr"),
          by_step("kv_indices"),
          static_cast<int>(table.batch() * branches),
          static_cast<int>(branches)};
}

void build(const Lists& lists, int64_t steps, const Call& call) {
  constexpr int64_t kSlotsPerBlock = 2048;  // in a list of the mean length
  const int64_t mean = call.outputs.at("kv_indices").shape.back() / std::max(lists.count, 1);
  const int64_t parts = std::clamp<int64_t>(mean / kSlotsPerBlock, 1, 64);
  gpu::launch(CountSlots{lists}, {steps}, call.stream);
  gpu::launch(GatherSlots{lists, static_cast<int>(parts)}, {lists.count, steps, parts}, call.stream);
}

void run_plain(const Call& call) {
  const auto args = KvIndicesArgs::read(call.inputs, call.params);
  Lists lists = lists_of(args, call, 1);
  lists.starts = Indices(args.starts);
  build(lists, 1, call);
}

void run_draft(const Call& call) {
  const auto args = DraftKvIndicesArgs::read(call.inputs, call.params);
  Lists lists = lists_of(args, call, args.topk);
  lists.draft_steps = static_cast<int>(args.steps);
  lists.page_size = static_cast<int>(args.page_size);
  build(lists, args.steps, call);
}

}  // namespace

Launcher kv_indices_launcher() {
  return {"kv_indices", R"({"supports": {"mixed_indices": "any"}})", run_plain};
}

Launcher draft_kv_indices_launcher() {
  return {"draft_kv_indices", R"({"supports": {"mixed_indices": "any"}})", run_draft};
}

}  // namespace attncheck::optimized
