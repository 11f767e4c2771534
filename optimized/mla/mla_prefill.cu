// MLA without absorption, in passes: one for each chunk of the prefixes, and a last for the new tokens. A
// pass projects its latents to ragged keys and values, which the attention kernels take. A merge joins the
// passes. The batch-invariant mode has one pass, since where a prefix ends depends on how its request is cut.
#include <algorithm>

#include "core/limits.h"
#include "core/mla/mla.h"
#include "optimized/attention/attention.h"
#include "optimized/common/gemm.h"
#include "optimized/gpu/block.h"

namespace attncheck::optimized {
namespace {

constexpr int kMostChunks = 8;
constexpr int64_t kUsualChunk = 8192;

struct Passes {
  int chunks;
  int chunk_tokens;        // a longer prefix than kMostChunks of these gets longer chunks
  Table<int32_t> offsets;  // [chunks+1,B+1]: each pass's cu_seqlens_k

  // A request's chunks follow from its own lengths, and an empty one changes no bit of the merge.
  GPU_DEVICE Span keys_of(const Sequence& sequence, int pass) const {
    if (sequence.queries == 0) return {0, 0};
    const int prefix = gpu::max(sequence.keys - sequence.queries, 0);
    if (pass == chunks) return {chunks == 0 ? 0 : prefix, sequence.keys};
    const int size = gpu::max(chunk_tokens, gpu::ceil_div(prefix, int{kMostChunks}));
    return {gpu::min(pass * size, prefix), gpu::min((pass + 1) * size, prefix)};
  }
};

// Grid: (pass).
struct MeasurePasses {
  static constexpr const char* kName = "mla_measure_passes";
  static constexpr int kThreads = 128;
  static constexpr int kSharedBytes = gpu::kBlockScratchBytes<kThreads>;

  Batch batch;
  Passes passes;

  GPU_DEVICE void operator()() const {
    int total = 0;
    for (int first = 0; first <= batch.requests; first += kThreads) {
      const int request = first + gpu::thread_id();
      const Span keys =
          request < batch.requests ? passes.keys_of(Sequence(batch, request), gpu::block_x()) : Span{0, 0};
      const auto sums =
          gpu::scan_block<kThreads>(keys.end - keys.begin, 0, gpu::Sum{}, gpu::shared_memory<int>());
      if (request <= batch.requests)
        passes.offsets.data.store(passes.offsets.offset(gpu::block_x(), request), total + sums.exclusive);
      total += sums.total;
    }
  }
};

// Grid: (64 of the pass's keys, head).
template <class T>
struct ProjectLatents {
  using Tile = GemmTile<T>;
  static constexpr int kSide = Tile::kSide;
  static constexpr const char* kName = "mla_project_latents";
  static constexpr int kThreads = Tile::kThreads;
  static constexpr int kSharedBytes = Tile::kSharedBytes + kSide * 8;

  Batch batch;  // `k` views the whole entries, and `v` their latents
  Passes passes;
  Rows weights;  // [H*(Dn+Dv),C]
  Rows keys;     // [N,1,H,Dn+R]
  Rows values;   // [N,1,H,Dv]
  int pass;

  GPU_DEVICE void operator()() const {
    const int first = gpu::block_x() * kSide;
    const int count = gpu::min(int{kSide}, passes.offsets(pass, batch.requests) - first);
    if (count <= 0) return;
    if (gpu::thread_id() < count) entries().store(gpu::thread_id(), locate(first + gpu::thread_id()));
    const int nope_dim = keys.width - rope_dim();
    const int width = nope_dim + values.width;
    const float descale = batch.k_descale.value_or(1, 0);
    for (int left = 0; left < width; left += kSide) {
      gpu::barrier();  // the entries are located, and the last product has left its buffers
      const int columns = gpu::min(int{kSide}, width - left);
      Tile tile;
      tile.multiply(
          batch.v, count, [](int i) { return entries().load(i); }, weights, columns,
          [&](int j) { return weights.offset(gpu::block_y() * width + left + j, 0); });
      tile.for_each(count, columns, [&](int i, int j, float sum) {
        const bool is_key = left + j < nope_dim;
        store(is_key ? keys : values, first + i, left + j - (is_key ? 0 : nope_dim), sum * descale);
      });
    }
    for (int n = gpu::thread_id(); n < count * rope_dim(); n += kThreads) {
      const float number = load_number(entries().load(n / rope_dim()), batch.v.width + n % rope_dim());
      store(keys, first + n / rope_dim(), nope_dim + n % rope_dim(), number * descale);
    }
  }

  GPU_DEVICE int rope_dim() const { return batch.k.width - batch.v.width; }

  // The offsets in the cache of this block's keys.
  static GPU_DEVICE gpu::Shared<int64_t> entries() {
    return gpu::shared_memory<int64_t>() + Tile::kSharedBytes / 8;
  }

  GPU_DEVICE int64_t locate(int row) const {
    int request = 0;
    for (int step = 1 << 20; step > 0; step /= 2) {  // to the last request that starts at or before the row
      if (request + step < batch.requests && passes.offsets(pass, request + step) <= row) request += step;
    }
    const Sequence sequence(batch, request);
    const int key = passes.keys_of(sequence, pass).begin + row - passes.offsets(pass, request);
    return sequence.locate(batch.k, key, 0, {0, sequence.queries});
  }

  GPU_DEVICE float load_number(int64_t entry, int column) const {
    if (batch.k.dtype == keys.dtype) return gpu::to_float(batch.k.data.template load<T>(entry + column * 2));
    return Fp8Decoder(batch.k.dtype)(batch.k.data.template load<uint8_t>(entry + column));
  }

  static GPU_DEVICE void store(const Rows& target, int row, int column, float value) {
    target.data.store(target.offset(row, 0, gpu::block_y()) + column * 2,
                      static_cast<uint16_t>(gpu::pack<T>(value, 0)));
  }
};

// The most keys that a pass can have, from shapes alone.
struct PassSizes {
  int64_t chunk_tokens;
  int64_t chunks;
  int64_t chunk_keys;
  int64_t new_keys;

  PassSizes(const MlaArgs& args, const Setup& setup)
      : chunk_tokens(args.chunk_tokens > 0 ? std::min(args.chunk_tokens, limits::kTokens) : kUsualChunk) {
    const Paging& paging = args.attention.paging;
    const int64_t all_keys = paging.table.numel() * paging.page_size;
    const int64_t wanted = ceil_div(paging.table.shape.back() * paging.page_size, chunk_tokens);
    chunks = setup.batch_invariant ? 0 : std::min<int64_t>(wanted, kMostChunks);
    chunk_keys =
        std::min(all_keys, paging.batch * chunk_tokens + (wanted > chunks ? all_keys / kMostChunks : 0));
    new_keys = chunks == 0 ? all_keys : std::min(all_keys, args.attention.tokens());
  }
};

// What a pass comes down to, but for its offsets and whether it is causal.
AttentionArgs projected_attention(const MlaArgs& args, int64_t keys, Workspace& workspace) {
  AttentionArgs a = args.attention;
  a.k = workspace.take("the projected keys", a.q.dtype, {keys, 1, a.heads(), a.head_dim()});
  a.v = workspace.take("the projected values", a.q.dtype, {keys, 1, a.heads(), args.head_dim_v()});
  a.paging = {KeyForm::ragged, a.batch(), keys};
  a.k_descale = a.v_descale = std::nullopt;
  a.num_splits = 1;  // so that a value meets one merge, and the kernels need no workspace
  return a;
}

struct PrefillScratch {
  PassSizes sizes;
  Tensor offsets;
  AttentionArgs attention;
  PartialStates states;

  PrefillScratch(const MlaArgs& args, const Setup& setup, Workspace& workspace)
      : sizes(args, setup),
        offsets(workspace.take("the passes' offsets", DType::i32,
                               {sizes.chunks + 1, args.attention.batch() + 1})),
        attention(projected_attention(args, std::max(sizes.chunk_keys, sizes.new_keys), workspace)),
        states(workspace, attention, attention.tokens(), sizes.chunks + 1) {}
};

template <class T>
void launch_kernels(const MlaArgs& args, const Call& call) {
  Workspace workspace(call);
  PrefillScratch scratch(args, *call.setup, workspace);
  AttentionArgs& a = scratch.attention;
  const PassSizes& sizes = scratch.sizes;
  const Batch batch = batch_of(args.attention, call);
  const Passes passes{static_cast<int>(sizes.chunks), static_cast<int>(sizes.chunk_tokens),
                      Table<int32_t>(scratch.offsets)};
  gpu::launch(MeasurePasses{batch, passes}, {sizes.chunks + 1}, call.stream);
  for (int pass = 0; pass <= sizes.chunks; ++pass) {
    const bool last = pass == sizes.chunks;
    gpu::launch(ProjectLatents<T>{batch, passes, Rows(*args.kv_b_proj), Rows(a.k), Rows(a.v), pass},
                {ceil_div(last ? sizes.new_keys : sizes.chunk_keys, GemmTile<T>::kSide), a.heads()},
                call.stream);
    a.paging.offsets = scratch.offsets.select(0, pass);
    a.causal = last && args.attention.causal;
    launch_attention(a, scratch.states.from(pass), workspace, call);
  }
  launch_merge(scratch.states, a.cu_seqlens_q, call);
}

void run_mla_prefill(const Call& call) {
  const auto args = MlaArgs::read_prefill(call.inputs, call.params);
  if (args.attention.q.dtype == DType::f32) throw gpu::Unsupported("q must be 16-bit");
  if (args.attention.batch() == 0 || args.attention.tokens() == 0) return;
  if (args.attention.q.dtype == DType::f16) {
    launch_kernels<gpu::F16>(args, call);
  } else {
    launch_kernels<gpu::BF16>(args, call);
  }
}

int64_t mla_prefill_workspace_bytes(const Call& call) {
  Workspace workspace;
  const PrefillScratch scratch(MlaArgs::read_prefill(call.inputs, call.params), *call.setup, workspace);
  return workspace.bytes();
}

}  // namespace

Launcher mla_prefill_launcher() {
  return {"mla_prefill", R"({"supports": {
    "dtype": ["f16", "bf16"],
    "kv_dtype": ["f16", "bf16", "e4m3fn", "e4m3fnuz", "e5m2"],
    "latent_dim": {"multiple_of": 8}, "rope_dim": {"max": 64, "multiple_of": 8},
    "nope_dim": {"max": 192, "multiple_of": 8}, "head_dim_v": {"max": 256, "multiple_of": 8},
    "mixed_indices": "any", "wide_descale": "any", "negative_scale": "any",
    "alignment": 8
  }, "arithmetic": {"states": "f32"}})",
          run_mla_prefill, mla_prefill_workspace_bytes};
}

}  // namespace attncheck::optimized
