// Launches attention. It reads shapes only, allocates no device memory and never waits, so a graph can
// capture it.
#include "core/attention/attention.h"

#include <algorithm>

#include "optimized/attention/decode.h"
#include "optimized/attention/prefill.h"
#include "optimized/gpu/launch.h"

namespace attncheck::optimized {
namespace {

constexpr int kMostWidth = 256;
constexpr int kMostSplits = 64;
constexpr int kInvariantSplits = 16;
constexpr int kWorthSplitting = 256;  // keys: below this, a split's fixed costs outweigh its work
constexpr int kBlocksPerMultiprocessor = 4;

int narrow(int64_t value) { return static_cast<int>(value); }

// The most keys that a request could have, from the shapes alone.
int64_t key_capacity(const Paging& paging) {
  return paging.form == KeyForm::ragged ? paging.pages : paging.table.shape.back() * paging.page_size;
}

struct DecodeShape {
  int most_splits;
  int least_keys;
  int64_t grid_splits;
  int64_t queries;   // the most in one request
  int64_t partials;  // tokens

  DecodeShape(const AttentionArgs& args, const Setup& setup) {
    const int64_t busy = ceil_div(int64_t{kBlocksPerMultiprocessor} * setup.device.multiprocessors,
                                  std::max<int64_t>(args.batch() * args.kv_heads(), 1));
    const int64_t chosen = setup.batch_invariant ? kInvariantSplits : busy;
    most_splits = narrow(std::min<int64_t>(args.num_splits > 0 ? args.num_splits : chosen, kMostSplits));
    least_keys = args.num_splits > 0 ? gpu::kTile : kWorthSplitting;
    grid_splits = std::clamp<int64_t>(ceil_div(key_capacity(args.paging), least_keys), 1, most_splits);
    queries = decode_queries(narrow(args.group()));
    partials = grid_splits == 1 ? 0 : std::min(args.tokens(), args.batch() * queries);
  }

  int64_t workspace_bytes(const AttentionArgs& args) const {
    return partials * args.heads() * grid_splits * (args.head_dim_v() + 1) * 4;
  }
};

// fp32 partial outputs, then their LSEs.
States partials_in(const Tensor& workspace, const AttentionArgs& args, const DecodeShape& shape) {
  if (workspace.bytes() < shape.workspace_bytes(args)) throw gpu::Error("the workspace is too small");
  const Shape outs_shape{shape.partials, args.heads(), shape.grid_splits, args.head_dim_v()};
  const Shape lses_shape{shape.partials, args.heads(), shape.grid_splits};
  const Tensor outs{DType::f32, outs_shape, compact_strides(outs_shape), workspace.data, {}, {}};
  const Tensor lses{DType::f32, lses_shape, compact_strides(lses_shape), workspace.data + outs.bytes(),
                    {},         {}};
  States partials{Rows(outs), Table<float>(lses)};
  partials.out.data = gpu::Global<std::byte>(outs.data, outs.bytes(), "the partial outputs");
  partials.lse.data = gpu::Global<float>(lses.data, lses.bytes(), "the partial LSEs");
  return partials;
}

template <class T, int kWidth>
void launch_kernels(const AttentionArgs& args, const Call& call) {
  const Batch batch = batch_of(args, call);
  const DecodeShape shape(args, *call.setup);
  if (args.tokens() > shape.queries) {
    const int64_t tiles = Prefill<T, kWidth>::tiles_for(args.tokens() * args.group(), args.batch());
    gpu::launch(Prefill<T, kWidth>{batch, tiles}, {tiles, args.kv_heads()}, call.stream);
  }
  const Splitting splitting{shape.most_splits, shape.least_keys, shape.partials == args.tokens(),
                            partials_in(call.workspace, args, shape)};
  const int64_t row_tiles = ceil_div(std::min(shape.queries, args.tokens()) * args.group(), gpu::kTile);
  gpu::launch(Decode<T, kWidth>{batch, splitting, narrow(row_tiles)},
              {args.batch() * row_tiles, args.kv_heads(), shape.grid_splits}, call.stream);
  if (shape.grid_splits > 1)
    gpu::launch(MergeSplits{batch, splitting}, {args.batch(), args.kv_heads()}, call.stream);
}

template <class T>
void launch_for_width(const AttentionArgs& args, const Call& call) {
  const int64_t width = std::max(args.head_dim(), args.head_dim_v());
  if (width > kMostWidth || args.head_dim() % kChunk != 0 || args.head_dim_v() % kChunk != 0) {
    throw gpu::Unsupported("head sizes must be multiples of 8, up to 256");
  }
  if (width <= 64) {
    launch_kernels<T, 64>(args, call);
  } else if (width <= 128) {
    launch_kernels<T, 128>(args, call);
  } else {
    launch_kernels<T, kMostWidth>(args, call);
  }
}

// FP8 queries are widened to bf16, like the keys that go with them.
void run(const Call& call) {
  const auto args = AttentionArgs::read(call.inputs, call.params);
  if (args.q.dtype == DType::f32) throw gpu::Unsupported("q must be 16-bit or FP8");
  if (args.batch() == 0 || args.tokens() == 0) return;
  if (args.q.dtype == DType::f16) {
    launch_for_width<gpu::F16>(args, call);
  } else {
    launch_for_width<gpu::BF16>(args, call);
  }
}

int64_t workspace_bytes(const Call& call) {
  const auto args = AttentionArgs::read(call.inputs, call.params);
  return DecodeShape(args, *call.setup).workspace_bytes(args);
}

}  // namespace

Launcher attention_launcher() {
  return {"attention", R"({
    "dtype": ["f16", "bf16", "e4m3fn", "e4m3fnuz", "e5m2"],
    "kv_dtype": ["f16", "bf16", "e4m3fn", "e4m3fnuz", "e5m2"],
    "head_dim": {"max": 256, "multiple_of": 8},
    "head_dim_v": {"max": 256, "multiple_of": 8},
    "sink_dtype": "any", "alibi_dtype": "any", "mixed_indices": "any",
    "wide_descale": "any", "negative_scale": "any",
    "alignment": 8
  })",
          run, workspace_bytes};
}

}  // namespace attncheck::optimized
