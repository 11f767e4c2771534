#include "core/attention/merge_states.h"

#include "optimized/attention/states.h"
#include "optimized/gpu/launch.h"

namespace attncheck::optimized {
namespace {

// One thread for every eight channels of the output.
struct MergeStates {
  static constexpr const char* kName = "merge_states";
  static constexpr int kThreads = 128;
  static constexpr int kSharedBytes = 0;

  States from;
  States to;
  int states;
  int heads;
  int64_t rows;

  GPU_DEVICE void operator()() const {
    const int chunks = to.out.width / kChunk;
    const int64_t index = int64_t{gpu::block_x()} * kThreads + gpu::thread_id();
    const int64_t row = index / chunks;
    if (row >= rows) return;
    merge_chunk(from, row / heads, states, to, row / heads, static_cast<int>(row % heads),
                static_cast<int>(index % chunks) * kChunk);
  }
};

void run(const Call& call) {
  const auto args = MergeStatesArgs::read(call.inputs, call.params);
  if (args.head_dim_v() % kChunk != 0) throw gpu::Unsupported("the head size must be a multiple of 8");
  const Tensor outs = args.outs.transposed(0, 1).transposed(1, 2);
  const Tensor lses = args.lses.transposed(0, 1).transposed(1, 2);
  const MergeStates kernel{{Rows(outs), Table<float>(lses)},
                           output_states(call),
                           static_cast<int>(args.states()),
                           static_cast<int>(args.heads()),
                           args.tokens() * args.heads()};
  gpu::launch(kernel, {ceil_div(kernel.rows * args.head_dim_v() / kChunk, MergeStates::kThreads)},
              call.stream);
}

}  // namespace

Launcher merge_states_launcher() {
  return {"merge_states", R"({"head_dim_v": {"multiple_of": 8}, "alignment": 8})", run};
}

}  // namespace attncheck::optimized
