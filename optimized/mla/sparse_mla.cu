// Sparse MLA. A block takes up to 32 heads of one token and one split of its lists, and gathers those entries
// into shared memory, dequantizing packed ones on the way. merge_states joins the splits.
#include <algorithm>

#include "core/mla/mla.h"
#include "optimized/attention/attention.h"
#include "optimized/common/workspace.h"
#include "optimized/gpu/launch.h"
#include "optimized/mla/packed_entries.h"

namespace attncheck::optimized {
namespace {

constexpr int kMostSparseSplits = 16;
constexpr int kWorthSplitting = 128;  // entries

// A cache, and every token's list of its slots.
struct Lists {
  Indices indices;  // [T,k]
  Indices lengths;  // [T]; may be absent
  int topk = 0;
  int first_key = 0;  // where the list starts among a token's keys: at a whole tile
  bool wide = false;  // int64, whose sign is in the high half
  Rows plain;
  PackedCache packed;  // if absent, the cache is `plain`
  Divisor by_page_size;

  Lists() = default;
  Lists(const ListedCache& list, int64_t first)
      : indices(list.indices),
        lengths(list.topk_length),
        topk(static_cast<int>(list.topk())),
        first_key(static_cast<int>(first)),
        wide(list.indices.dtype == DType::i64),
        plain(list.is_packed() ? Rows() : Rows(list.kv_cache)),
        packed(list.is_packed() ? PackedCache(list.kv_cache, list.layout()) : PackedCache()),
        by_page_size(list.page_size()) {}

  GPU_DEVICE int length(int token) const { return lengths.present ? lengths(token) : topk; }

  // What the cache's stager takes. A skipped entry is staged as zeros: any slot read in its place could hold
  // NaN.
  GPU_DEVICE int64_t locate(int token, int key) const {
    const int64_t at = indices.offset(token, key);
    const int slot = wide && indices.data.load(at + 1) < 0 ? -1 : indices.data.load(at);
    if (slot < 0) return kNoRow;
    return packed.present ? slot : plain.offset(by_page_size.quotient(slot), by_page_size.remainder(slot));
  }
};

int64_t first_extra_key(const SparseMlaArgs& a) { return round_up(a.topk(), kLatentKeys); }

int64_t keys_of_token(const SparseMlaArgs& a) {
  return a.extra ? first_extra_key(a) + a.extra->topk() : a.topk();
}

// One token, as a request of one query whose key j is the j-th entry of a list.
struct List {
  int index;
  int first_token;

  static GPU_DEVICE Span keys_seen_by_all(Span /*tokens*/) { return {0, 0}; }
};

// Stages whichever cache is present.
template <class T>
struct EitherStager {
  bool is_packed;
  EntryStager<T> plain;
  PackedStager<T> packed;

  GPU_DEVICE void start(EntryTile<T> target, gpu::Shared<int64_t> offsets) {
    is_packed ? packed.start(offsets) : plain.start(target, offsets);
  }
  GPU_DEVICE void finish(EntryTile<T> target) const {
    is_packed ? packed.finish(target) : plain.finish(target);
  }
};

// Grid: (token and 32 heads, split).
template <class T>
struct SparseMla {
  using Block = LatentBlock<T, List>;
  static constexpr const char* kName = "sparse_mla";
  static constexpr int kThreads = Block::kThreads;
  static constexpr int kSharedBytes = Block::kSharedBytes;

  Batch batch;     // its output holds a state for each split
  Lists lists[2];  // without a second cache, the second is empty
  LatentTeams teams;
  int split_size;

  GPU_DEVICE void operator()() const {
    const int head_tiles = gpu::ceil_div(batch.group, kLatentRows);
    const int token = gpu::block_x() / head_tiles;
    const int first_head = gpu::block_x() % head_tiles * kLatentRows;
    const List list{token, token};
    const BlockRows<List> rows(batch, list, 0, first_head, gpu::min(first_head + kLatentRows, batch.group));
    const Rows no_rope;
    Block block(batch, no_rope, rows);
    // As a loop, this would take more scalar registers than AMD has.
    GPU_UNROLL
    for (int n = 0; n < 2; ++n) {
      const Lists& own = gpu::reload_args(*this).lists[n];
      const int begin = gpu::block_y() * split_size - own.first_key;
      const EitherStager<T> stager{own.packed.present, {own.plain, teams}, PackedStager<T>(own.packed)};
      block.attend(
          {gpu::max(begin, 0), gpu::min(begin + split_size, own.length(token))}, stager,
          [&](int key) { return own.locate(token, key); },
          [&](LatentScores& scores, int /*warp_row*/, int /*first*/, uint32_t loaded) {
            rows.apply_scale(scores);
            hide_skipped(scores, loaded);
          });
    }
    block.write({batch.output, token, gpu::block_y(), /*with_sink=*/gpu::block_y() == 0});
  }

  static GPU_DEVICE void hide_skipped(LatentScores& scores, uint32_t loaded) {
    const uint32_t mine = loaded >> gpu::tile_column(0);
    GPU_UNROLL
    for (int i = 0; i < kLatentKeys / gpu::kTile * gpu::kTileColumns; ++i) {
      const int n = i / gpu::kTileColumns;
      const int c = i % gpu::kTileColumns;
      const bool seen = (mine >> (n * gpu::kTile + gpu::tile_column(c) - gpu::tile_column(0)) & 1U) != 0;
      GPU_UNROLL
      for (auto& row : scores[n].at) row[c] = seen ? row[c] : -gpu::kInf;
    }
  }
};

struct SparseScratch {
  LatentTeams teams;
  int64_t blocks;  // in one split
  int64_t splits;
  Tensor outs;  // [S,T,H,C], if there are several
  Tensor lses;  // [S,T,H]

  SparseScratch(const SparseMlaArgs& a, const Setup& setup, Workspace& workspace)
      : teams(LatentTeams::for_rows(a.is_packed() ? kLatentRows : a.heads())),
        blocks(a.tokens() * ceil_div(a.heads(), kLatentRows)) {
    // As many as fit in one wave of blocks: a few more would double the time.
    const int64_t wave = int64_t{setup.device.multiprocessors} * teams.resident_blocks();
    const int64_t busy = std::max<int64_t>(1, wave / std::max<int64_t>(blocks, 1));
    splits = std::clamp<int64_t>(
        ceil_div(keys_of_token(a), kWorthSplitting), 1,
        setup.batch_invariant ? kMostSparseSplits / 2 : std::min<int64_t>(busy, kMostSparseSplits));
    const int64_t states = splits == 1 ? 0 : splits;
    outs = workspace.take("the partial outputs", DType::f32, {states, a.tokens(), a.heads(), a.latent_dim});
    lses = workspace.take("the partial LSEs", DType::f32, {states, a.tokens(), a.heads()});
  }
};

template <class T>
void launch_kernels(const SparseMlaArgs& a, const Call& call) {
  Workspace workspace(call);
  const SparseScratch scratch(a, *call.setup, workspace);
  const Tensor outs = scratch.outs.transposed(0, 1).transposed(1, 2);
  const Tensor lses = scratch.lses.transposed(0, 1).transposed(1, 2);
  Batch batch;
  batch.q = Rows(a.q);
  batch.q_descale = Reals(a.q_descale);
  batch.k_descale = batch.v_descale = Reals(a.kv_descale);
  batch.output = scratch.splits == 1 ? output_states(call) : States{Rows(outs), Table<float>(lses)};
  batch.sinks = Reals(a.sinks);
  batch.group = static_cast<int>(a.heads());
  batch.scale = static_cast<float>(a.scale);
  const SparseMla<T> kernel{
      batch,
      {Lists(a, 0), a.extra ? Lists(*a.extra, first_extra_key(a)) : Lists()},
      scratch.teams,
      static_cast<int>(round_up(ceil_div(keys_of_token(a), scratch.splits), kLatentKeys))};
  gpu::launch(kernel, {scratch.blocks, scratch.splits}, call.stream, scratch.teams.size());
  if (scratch.splits > 1) launch_merge_states(scratch.outs, scratch.lses, call);
}

void run_sparse_mla(const Call& call) {
  const auto args = SparseMlaArgs::read(call.inputs, call.params);
  expect_latent_sizes(args.q.dtype, args.latent_dim, args.rope_dim());
  if (args.q.dtype == DType::f16) {
    launch_kernels<gpu::F16>(args, call);
  } else {
    launch_kernels<gpu::BF16>(args, call);
  }
}

int64_t sparse_mla_workspace_bytes(const Call& call) {
  Workspace workspace;
  const SparseScratch scratch(SparseMlaArgs::read(call.inputs, call.params), *call.setup, workspace);
  return workspace.bytes();
}

}  // namespace

Launcher sparse_mla_launcher() {
  return {"sparse_mla", R"({"supports": {
    "dtype": ["f16", "bf16", "e4m3fn", "e4m3fnuz", "e5m2"],
    "kv_dtype": ["f16", "bf16", "e4m3fn", "e4m3fnuz", "e5m2", "packed"],
    "latent_dim": {"max": 512, "multiple_of": 16}, "rope_dim": {"max": 64, "multiple_of": 8},
    "sink_dtype": "any", "mixed_indices": "any", "negative_scale": "any",
    "cache_format": "any", "descale": "any", "wide_descale": "any", "extra_cache": "any",
    "extra_format": "any", "extra_topk": "any", "extra_page_size": "any", "extra_length": "any",
    "alignment": 8
  }})",
          run_sparse_mla, sparse_mla_workspace_bytes};
}

}  // namespace attncheck::optimized
