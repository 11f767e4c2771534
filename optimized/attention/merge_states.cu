#include "core/attention/merge_states.h"

#include "optimized/attention/attention.h"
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
  Indices real_tokens;  // [1], if later ones are padding

  GPU_DEVICE void operator()() const {
    const int chunks = to.out.width / kChunk;
    const int64_t index = int64_t{gpu::block_x()} * kThreads + gpu::thread_id();
    const int64_t row = index / chunks;
    if (row >= rows || (real_tokens.present && row / heads >= real_tokens(0))) return;
    merge_chunk(from, row / heads, states, to, row / heads, static_cast<int>(row % heads),
                static_cast<int>(index % chunks) * kChunk);
  }
};

// One thread for every row.
struct MergeLses {
  static constexpr const char* kName = "merge_lses";
  static constexpr int kThreads = 128;
  static constexpr int kSharedBytes = 0;

  Table<float> from;  // [T,H,S]
  Table<float> to;    // [T,H]
  int states;
  int heads;
  int64_t rows;

  GPU_DEVICE void operator()() const {
    const int64_t row = int64_t{gpu::block_x()} * kThreads + gpu::thread_id();
    if (row >= rows) return;
    const int64_t token = row / heads;
    const auto head = static_cast<int>(row % heads);
    const float top = largest_lse(from, token, head, states);
    float total = 0;
    for (int s = 0; s < states; ++s) {
      const float lse = from(token, head, s);
      if (lse != gpu::kInf && lse != -gpu::kInf) total += gpu::exp2((lse - top) * kLog2E);
    }
    to.data.store(to.offset(token, head), top + gpu::log2(total) * kLn2);
  }
};

Tensor by_row(const Tensor& states) { return states.transposed(0, 1).transposed(1, 2); }

// `lses` is [T,H,S].
void launch_kernel(const Tensor& outs, const Tensor& lses, const States& to, const Indices& real_tokens,
                   const Call& call) {
  const MergeStates kernel{{Rows(outs), Table<float>(lses)}, to,
                           static_cast<int>(lses.shape[2]),  static_cast<int>(lses.shape[1]),
                           lses.shape[0] * lses.shape[1],    real_tokens};
  gpu::launch(kernel, {ceil_div(kernel.rows * outs.shape[3] / kChunk, MergeStates::kThreads)}, call.stream);
}

// A thread overwrites only the channels that it has read. But all of a row's threads read its LSEs, and they
// may be in several blocks, so a second launch writes the merged one.
void launch_in_place(const MergeStatesArgs& args, const Call& call) {
  const States to = output_states(call);
  launch_kernel(by_row(args.outs), by_row(args.lses), {to.out, {}}, {}, call);
  if (!to.lse.present) return;
  const MergeLses kernel{Table<float>(by_row(args.lses)), to.lse, static_cast<int>(args.states()),
                         static_cast<int>(args.heads()), args.tokens() * args.heads()};
  gpu::launch(kernel, {ceil_div(kernel.rows, MergeLses::kThreads)}, call.stream);
}

void run_merge_states(const Call& call) {
  const auto args = MergeStatesArgs::read(call.inputs, call.params);
  if (args.head_dim_v() % kChunk != 0) throw gpu::Unsupported("the head size must be a multiple of 8");
  if (args.out_state >= 0) {
    launch_in_place(args, call);
  } else {
    launch_merge_states(args.outs, args.lses, call);
  }
}

}  // namespace

void launch_merge(const PartialStates& states, const Tensor& cu_seqlens_q, const Call& call) {
  const int64_t batch = cu_seqlens_q.shape[0] - 1;
  launch_kernel(states.outs, states.lses, output_states(call),
                Indices(cu_seqlens_q.slice(0, batch, batch + 1)), call);
}

void launch_merge_states(const Tensor& outs, const Tensor& lses, const Call& call) {
  launch_kernel(by_row(outs), by_row(lses), output_states(call), {}, call);
}

Launcher merge_states_launcher() {
  return {"merge_states",
          R"({"supports": {"head_dim_v": {"multiple_of": 8}, "out_state": "any", "alignment": 8}})",
          run_merge_states};
}

}  // namespace attncheck::optimized
