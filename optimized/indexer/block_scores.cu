// A warp holds up to 32 rows of one request in registers, a row being one head of one token, and streams some
// whole blocks of that request's keys past them, from global memory straight into operands. A lane keeps the
// largest score of its columns until a block ends, so there is no shared memory and no barrier. All heads and
// drafts of a decode step fit in one warp, which reads each key once.
#include "core/indexer/block_scores.h"

#include <algorithm>

#include "optimized/common/call.h"
#include "optimized/common/divisor.h"
#include "optimized/gpu/launch.h"
#include "optimized/indexer/row_quarters.h"

namespace attncheck::optimized {
namespace {

constexpr int kScoringWarps = 4;
constexpr int kRowTiles = 2;
constexpr int kWarpRows = kRowTiles * gpu::kTile;
constexpr int kLaneRows = kRowTiles * gpu::kTileRows;
constexpr int kLeastWarpKeys = 512;  // a warp's queries are then at most 1/16 of the bytes that it reads

struct BlockScoring {
  Rows q;
  Rows k_cache;
  Indices cu_seqlens_q;
  Indices block_table;
  Indices seq_lens;
  Table<float> scores;
  Divisor heads;
  Divisor page_size;
  Divisor block;
  float scale;
  int first_blocks;
  int local_blocks;
  int requests;
  int groups;  // of kWarpRows rows; at most one of each request's is empty
  int splits;

  GPU_DEVICE int first_group(int request) const {
    return cu_seqlens_q(request) * heads.value() / kWarpRows + request;
  }

  GPU_DEVICE int request_of(int group) const {
    int request = 0;
    for (int end = requests; end - request > 1;) {
      const int middle = (request + end) / 2;
      const bool started = first_group(middle) <= group;
      request = started ? middle : request;
      end = started ? end : middle;
    }
    return request;
  }

  GPU_DEVICE int blocks_of(int keys) const { return block.quotient(keys + block.value() - 1); }
};

// A warp's rows, counted from the request's first.
struct RowGroup {
  int request;
  int first_token;  // the request's
  int cached;       // the position of that token, which may be negative
  int first;
  int end;
};

template <class T>
class WarpScorer {
  using Quarter = RowQuarter<T, 2, 16>;
  using Tile = gpu::Operand[kParts];

 public:
  GPU_DEVICE WarpScorer(const BlockScoring& job, const RowGroup& rows) : job_(job), rows_(rows) {}

  GPU_DEVICE void score(int begin, int end) {
    start_page(begin, end);
    start_keys(begin, end);
    load_queries();
    int column = job_.block.quotient(begin);
    for (int first = begin; first < end; first += gpu::kTile) {
      Tile keys;
      GPU_UNROLL
      for (int r = 0; r < gpu::kTileRows; ++r) next_[r].finish(job_.k_cache.dtype, keys, r);
      if (first + gpu::kTile < end) start_keys(first + gpu::kTile, end);
      gpu::Accumulator dots[kRowTiles] = {};
      multiply(keys, dots);
      for (; column * job_.block.value() < gpu::min(first + gpu::kTile, end); ++column) {
        const int block_end = gpu::min((column + 1) * job_.block.value(), end);
        take_largest(dots, first, column * job_.block.value(), block_end);
        if (block_end > first + gpu::kTile) break;
        store_block(column);
      }
    }
  }

 private:
  GPU_DEVICE int row_of(int n) const {
    return rows_.first + n / gpu::kTileRows * gpu::kTile + gpu::tile_row(n % gpu::kTileRows);
  }
  GPU_DEVICE bool has_tile(int tile) const { return rows_.first + tile * gpu::kTile < rows_.end; }

  // Past the end, a lane takes the last key again.
  static GPU_DEVICE int key_of(int first, int end, int r) {
    return gpu::min(first + gpu::tile_row(r), end - 1);
  }

  GPU_DEVICE void start_page(int first, int end) {
    GPU_UNROLL
    for (int r = 0; r < gpu::kTileRows; ++r) {
      const int entry = job_.page_size.quotient(key_of(first, end, r));
      pages_[r] = job_.block_table.data.fetch(job_.block_table.offset(rows_.request, entry));
    }
  }

  // Keys load one tile ahead of their use, and page numbers two.
  GPU_DEVICE void start_keys(int first, int end) {
    GPU_UNROLL
    for (int r = 0; r < gpu::kTileRows; ++r) {
      const int offset = job_.page_size.remainder(key_of(first, end, r));
      next_[r].start(job_.k_cache, job_.k_cache.offset(pages_[r].get(), offset));
    }
    start_page(first + gpu::kTile, end);
  }

  // Channels past the width are zeros, which cancel the finite numbers that the keys repeat there.
  GPU_DEVICE void load_queries() {
    GPU_UNROLL
    for (int n = 0; n < kLaneRows; ++n) {
      const int row = gpu::min(row_of(n), rows_.end - 1);
      const int token = job_.heads.quotient(row);
      seen_[n] = row_of(n) < rows_.end ? gpu::max(rows_.cached + token + 1, 0) : 0;
      best_[n] = -gpu::kInf;
      Quarter quarter;
      if (has_tile(n / gpu::kTileRows))
        quarter.start(job_.q, job_.q.offset(rows_.first_token + token, job_.heads.remainder(row)));
      quarter.zero_from(job_.q.width);
      quarter.finish(job_.q.dtype, queries_[n / gpu::kTileRows], n % gpu::kTileRows);
    }
  }

  GPU_DEVICE void multiply(const Tile& keys, gpu::Accumulator (&dots)[kRowTiles]) const {
    GPU_UNROLL
    for (int tile = 0; tile < kRowTiles; ++tile) {
      if (!has_tile(tile)) continue;
      GPU_UNROLL
      for (int part = 0; part < kParts; ++part)
        gpu::multiply_add<T>(dots[tile], queries_[tile][part], transposed(keys[part]));
    }
  }

  // Of the tile that starts at key `first`, the keys from `begin` up to `end`.
  GPU_DEVICE void take_largest(const gpu::Accumulator (&dots)[kRowTiles], int first, int begin, int end) {
    GPU_UNROLL
    for (int n = 0; n < kLaneRows; ++n) {
      GPU_UNROLL
      for (int c = 0; c < gpu::kTileColumns; ++c) {
        const int key = first + gpu::tile_column(c);
        const float score = job_.scale * dots[n / gpu::kTileRows].at[n % gpu::kTileRows][c];
        if (key >= begin && key < gpu::min(end, seen_[n])) best_[n] = gpu::larger(best_[n], score);
      }
    }
  }

  GPU_DEVICE void store_block(int column) {
    GPU_UNROLL
    for (int n = 0; n < kLaneRows; ++n) {
      if (!has_tile(n / gpu::kTileRows)) continue;
      const float best = gpu::reduce_row(best_[n], gpu::Max{});
      best_[n] = -gpu::kInf;
      const int valid = job_.blocks_of(seen_[n]);
      if (quarter_id() != 0 || column >= valid) continue;
      const bool forced = column < job_.first_blocks || column >= valid - job_.local_blocks;
      const int64_t at = job_.scores.offset(rows_.first_token + job_.heads.quotient(row_of(n)),
                                            job_.heads.remainder(row_of(n)), column);
      job_.scores.data.store(at, forced ? float{gpu::kInf} : best);
    }
  }

  const BlockScoring& job_;
  RowGroup rows_;
  Tile queries_[kRowTiles];
  int seen_[kLaneRows];  // keys
  float best_[kLaneRows];
  gpu::Pending<int32_t> pages_[gpu::kTileRows];
  Quarter next_[gpu::kTileRows];
};

// Grid: (four groups of rows, split). The warps of a prefill's block read the same keys, through the cache.
template <class T>
struct BlockScores : BlockScoring {
  static constexpr const char* kName = "block_scores";
  static constexpr int kThreads = kScoringWarps * gpu::kLanes;
  static constexpr int kSharedBytes = 0;

  GPU_DEVICE void operator()() const {
    // The last rows come first, since in a prefill they have the most keys.
    const int group = groups - 1 - gpu::uniform(gpu::block_x() * kScoringWarps + gpu::warp_id());
    if (group < 0) return;
    const int request = request_of(group);
    const int first_token = cu_seqlens_q(request);
    const int queries = cu_seqlens_q(request + 1) - first_token;
    const int first = (group - first_group(request)) * kWarpRows;
    const RowGroup rows{request, first_token, seq_lens(request) - queries, first,
                        gpu::min(first + kWarpRows, queries * heads.value())};
    if (rows.first >= rows.end) return;

    const int keys = gpu::max(rows.cached + heads.quotient(rows.end - 1) + 1, 0);
    const int used = gpu::max(1, gpu::min(splits, keys / kLeastWarpKeys));
    const int64_t share = int64_t{gpu::ceil_div(blocks_of(keys), used)} * block.value();
    const int64_t begin = gpu::block_y() * share;
    if (begin >= keys) return;
    WarpScorer<T>(*this, rows)
        .score(static_cast<int>(begin), static_cast<int>(gpu::min<int64_t>(begin + share, keys)));
  }
};

void run_block_scores(const Call& call) {
  const auto args = BlockScoresArgs::read(call.inputs, call.params);
  const Paging& paging = args.requests.paging;
  if (args.q.dtype == DType::f32 || args.head_dim() > kMostChannels || args.head_dim() % kChunk != 0)
    throw gpu::Unsupported("block_scores takes f16 or bf16 heads of up to 128 numbers, in multiples of 8");
  const int64_t rows = args.tokens() * args.heads();
  if (rows > INT32_MAX / 2) throw gpu::Unsupported("block_scores takes fewer than 2^30 rows");
  if (rows == 0 || paging.batch == 0 || args.columns() == 0) return;

  // About 32 warps for each multiprocessor. A score's bits do not depend on the split.
  const int64_t groups = rows / kWarpRows + paging.batch;
  const int64_t most =
      std::max<int64_t>(1, std::min(args.columns(), args.requests.columns() / kLeastWarpKeys));
  const int64_t splits = std::min(ceil_div(int64_t{32} * call.setup->device.multiprocessors, groups), most);
  const auto at_most_columns = [&](int64_t count) {
    return static_cast<int>(std::min(count, args.columns()));
  };
  const BlockScoring job{Rows(args.q),
                         Rows(args.k_cache),
                         Indices(args.requests.cu_seqlens_q),
                         Indices(paging.table),
                         Indices(paging.lengths),
                         Table<float>(call.outputs.at("scores")),
                         Divisor(args.heads()),
                         Divisor(paging.page_size),
                         Divisor(args.block),
                         static_cast<float>(args.scale),
                         at_most_columns(args.first_blocks),
                         at_most_columns(args.local_blocks),
                         static_cast<int>(paging.batch),
                         static_cast<int>(groups),
                         static_cast<int>(splits)};
  const gpu::Grid grid{ceil_div(groups, kScoringWarps), splits};
  if (args.q.dtype == DType::f16) {
    gpu::launch(BlockScores<gpu::F16>{job}, grid, call.stream);
  } else {
    gpu::launch(BlockScores<gpu::BF16>{job}, grid, call.stream);
  }
}

}  // namespace

Launcher block_scores_launcher() {
  return {
      "block_scores",
      R"({"supports": {"dtype": ["f16", "bf16"], "head_dim": {"max": 128, "multiple_of": 8}, "alignment": 8}})",
      run_block_scores};
}

}  // namespace attncheck::optimized
