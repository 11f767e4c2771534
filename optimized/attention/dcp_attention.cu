// Each rank's pass is attention over its own shard, which knows where in the request its keys stand. One more
// pass takes the new tokens and the sinks, and the N + 1 states are merged.
#include "core/attention/dcp_attention.h"

#include <algorithm>

#include "optimized/attention/attention.h"
#include "optimized/common/contract.h"
#include "optimized/gpu/launch.h"

namespace attncheck::optimized {
namespace {

// Grid: (requests, rank).
struct LocalLengths {
  static constexpr const char* kName = "local_lens";
  static constexpr int kThreads = 128;
  static constexpr int kSharedBytes = 0;

  Shard shards;
  Table<int32_t> local_lens;  // [N,B]
  int requests;

  GPU_DEVICE void operator()() const {
    const int request = gpu::block_x() * kThreads + gpu::thread_id();
    if (request >= requests) return;
    Shard shard = shards;
    shard.rank = gpu::block_y();
    local_lens.data.store(local_lens.offset(shard.rank, request),
                          shard.keys_before(shard.context_lens(request)));
  }
};

// All but its lengths.
AttentionArgs pass_of_rank(const DcpArgs& args, int rank) {
  AttentionArgs pass = args.fresh;
  pass.k = args.k_shards[rank];
  pass.v = args.v_shards[rank];
  pass.paging = args.context;
  pass.paging.page_size = args.page_size();
  pass.sinks.reset();
  return pass;
}

// The ranks' states, then that of the new tokens.
PartialStates states_in(Workspace& workspace, const DcpArgs& args) {
  return {workspace, args.fresh, args.fresh.tokens(), args.ranks() + 1};
}

void run_dcp_attention(const Call& call) {
  const auto args = DcpArgs::read(call.inputs, call.params);
  const Tensor& local_lens = call.outputs.at("local_lens");
  const int requests = static_cast<int>(args.fresh.batch());
  Shard shard{Indices(args.context.lengths), static_cast<int>(args.ranks()), 0, Divisor(args.interleave)};
  gpu::launch(LocalLengths{shard, Table<int32_t>(local_lens), requests},
              {ceil_div(requests, LocalLengths::kThreads), shard.ranks}, call.stream);
  if (requests == 0 || args.fresh.tokens() == 0) return;

  Workspace workspace(call);
  const PartialStates states = states_in(workspace, args);
  for (; shard.rank < shard.ranks; ++shard.rank) {
    AttentionArgs pass = pass_of_rank(args, shard.rank);
    pass.paging.lengths = local_lens.select(0, shard.rank);
    launch_attention(pass, states.from(shard.rank), workspace, call, shard);
  }
  launch_attention(args.fresh, states.from(shard.ranks), workspace, call);
  launch_merge(states, args.fresh.cu_seqlens_q, call);
}

int64_t dcp_attention_workspace_bytes(const Call& call) {
  const auto args = DcpArgs::read(call.inputs, call.params);
  Workspace sizes;
  states_in(sizes, args);
  return std::max(attention_workspace_bytes(args.fresh, *call.setup, sizes),
                  attention_workspace_bytes(pass_of_rank(args, 0), *call.setup, sizes));
}

}  // namespace

Launcher dcp_attention_launcher() {
  const char* own = R"({"supports": {"alibi_dtype": "any"}, "arithmetic": {"states": "f32"}})";
  return {"dcp_attention", merge_contracts({kAttentionKernelsContract, own}), run_dcp_attention,
          dcp_attention_workspace_bytes};
}

}  // namespace attncheck::optimized
