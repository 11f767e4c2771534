// Attention on entries that are both key and value: 16 or 32 rows against a span of keys, 32 at a time.
//
// An entry enters shared memory once, and serves both products; the next entries load meanwhile. No warp
// could hold 16 rows of 576 query numbers and 512 sums, so a team of four warps shares the rows, and each
// takes every fourth tile of channels. They add up their partial dot products through shared memory, run the
// same softmax on them, and accumulate their own channels. A block is launched with one team or two.
#pragma once

#include "optimized/attention/block_rows.h"
#include "optimized/gpu/launch.h"

namespace attncheck::optimized {

inline constexpr int kMostLatent = 512;
inline constexpr int kMostEntry = 576;
inline constexpr int kLatentKeys = 32;
inline constexpr int kLatentRows = 32;  // at most
inline constexpr int kTeamWarps = 4;
inline constexpr int kTeamThreads = kTeamWarps * gpu::kLanes;

template <class T>
using EntryTile = gpu::SharedMatrix<T, kMostEntry>;

inline void expect_latent_sizes(DType q_dtype, int64_t latent_dim, int64_t rope_dim) {
  if (q_dtype == DType::f32) throw gpu::Unsupported("q must be 16-bit or FP8");
  if (latent_dim % gpu::kTile != 0 || rope_dim % kChunk != 0 || latent_dim > kMostLatent ||
      latent_dim + rope_dim > kMostEntry) {
    throw gpu::Unsupported("C must be a multiple of 16, up to 512, and R a multiple of 8, up to 576 - C");
  }
}

// A block's size. Its shared memory holds the buffers of entries, the offsets in the cache of the next keys,
// and each warp's partial dot products.
struct LatentTeams {
  static constexpr int kMost = kLatentRows / gpu::kTile;
  static constexpr int kBuffers = gpu::kAsyncCopies ? 2 : 1;  // or else the next entries wait in registers
  static constexpr int kBufferNumbers = kLatentKeys * kMostEntry;
  static constexpr int kLocatedKeys = 4 * kLatentKeys;
  static constexpr int kOffsetsAt = kBuffers * kBufferNumbers * 2;
  static constexpr int kScoresAt = kOffsetsAt + kLocatedKeys * 8;
  static constexpr int kScoreBytes = gpu::kTile * kLatentKeys * 4;  // of each warp

  int count;

  static LatentTeams for_rows(int64_t rows) { return {rows <= gpu::kTile ? 1 : kMost}; }

  // Two blocks of one team fit on an A100's or an H100's multiprocessor, and cover each other's waits.
  int resident_blocks() const { return gpu::kAsyncCopies ? kMost / count : 1; }

  GPU_HOST_DEVICE int rows() const { return count * gpu::kTile; }
  constexpr gpu::BlockSize size() const {
    return {count * kTeamThreads, kScoresAt + count * kTeamWarps * kScoreBytes};
  }
};

GPU_DEVICE int team_id() { return gpu::uniform(gpu::warp_id() / kTeamWarps); }

// Moves a tile of plain entries, as RowStager does. The teams take turns of 16 entries, or, where entries
// wait in registers, the first takes all.
template <class T>
class EntryStager {
  static constexpr int kTurn = gpu::kAsyncCopies ? gpu::kTile : kLatentKeys;

 public:
  GPU_DEVICE EntryStager(const Rows& cache, LatentTeams teams) : cache_(cache), teams_(teams) {}

  GPU_DEVICE void start(EntryTile<T> target, gpu::Shared<int64_t> offsets) {
    for_each_turn([&](int first) {
      stager_.start(target.from(first, 0), cache_, [&](int r) { return offsets.load(first + r); });
    });
  }

  GPU_DEVICE void finish(EntryTile<T> target) const {
    for_each_turn([&](int first) GPU_INLINE_LAMBDA { stager_.finish(target.from(first, 0), cache_); });
  }

 private:
  template <class Visit>
  GPU_DEVICE void for_each_turn(Visit visit) const {
    if constexpr (gpu::kAsyncCopies) {
      GPU_NO_UNROLL
      for (int first = team_id() * kTurn; first < kLatentKeys; first += teams_.rows()) visit(first);
    } else if (team_id() == 0) {
      visit(0);
    }
  }

  const Rows& cache_;
  LatentTeams teams_;
  RowStager<T, kMostEntry, kTurn, kTeamThreads> stager_;
};

using LatentScores = gpu::Accumulator[kLatentKeys / gpu::kTile];

template <class T, class Keys>
class LatentBlock {
  static constexpr int kTile = gpu::kTile;
  static constexpr int kKeyTiles = kLatentKeys / kTile;
  static constexpr int kDepthTiles = kMostEntry / kTile / kTeamWarps;  // of each warp
  static constexpr int kValueTiles = kMostLatent / kTile / kTeamWarps;
  static constexpr int kColumnStep = kTeamWarps * kTile;
  static constexpr int kBuffers = LatentTeams::kBuffers;
  static constexpr int kLocatedKeys = LatentTeams::kLocatedKeys;
  using Entries = EntryTile<T>;
  using Four = gpu::Vector<float, gpu::kTileColumns>;

 public:
  static constexpr int kThreads = LatentTeams{LatentTeams::kMost}.size().threads;
  static constexpr int kSharedBytes = LatentTeams{LatentTeams::kMost}.size().shared_bytes;
  static_assert(kLatentRows <= kLatentKeys, "Q passes through the last buffer");
  static_assert(kLocatedKeys <= kTeamThreads, "a thread locates one key");

  // A query is its row of batch.q, and then that of `q_rope`, whose width may be 0.
  GPU_DEVICE LatentBlock(const Batch& batch, const Rows& q_rope, const BlockRows<Keys>& rows)
      : batch_(batch), q_rope_(q_rope), rows_(rows) {}

  // A Stager works like an EntryStager, on the offsets that locate(key) gives; kNoRow makes an entry zeros.
  // to_logits(scores, warp_row, first, loaded) scales and masks the dot products with the keys from `first`
  // on. Bit j of `loaded` is set if key first + j has an offset. A further call adds its keys to the softmax.
  template <class Stager, class Locate, class ToLogits>
  GPU_DEVICE void attend(Span keys, const Stager& idle_stager, Locate locate, ToLogits to_logits) {
    if (keys.begin >= keys.end) return;
    gpu::barrier();  // a persistent block may still be reading its last tile
    if (!has_queries_) {
      stage_queries();
      clear_spare_columns();
    }
    locate_keys(keys, locate);
    gpu::wait_copies<0>();
    uint32_t loaded = 0;
    // Step -1 takes the queries in place of a tile of entries. A load ends in the step that began it: across
    // steps, nvcc would move its registers, and so wait for it.
    for (int step = -1, next = keys.begin;; ++step, next += kLatentKeys) {
      gpu::barrier();  // this tile is whole, and all warps are done with the last
      const Entries tile = entries(step & (kBuffers - 1));
      const Entries next_tile = entries((step + 1) & (kBuffers - 1));
      const int located = (step + 1) * kLatentKeys % kLocatedKeys;
      const bool more = next < keys.end;
      const uint32_t in_tile = loaded;
      Stager stager = idle_stager;
      if (more) {
        stager.start(next_tile, offsets() + located);
        loaded = static_cast<uint32_t>(
            gpu::ballot(offsets().load(located + gpu::lane_id() % kLatentKeys) != kNoRow));
      }
      if (step < 0 && !has_queries_) take_queries(tile);
      const bool working = step >= 0 && has_rows();
      LatentScores scores = {};
      if (working) {
        score_slice(scores, tile);
        share_slice(scores);
      }
      gpu::barrier();
      if (working) {
        add_slices(scores);
        to_logits(scores, warp_row(), next - kLatentKeys, in_tile);
        softmax_.update(scores);
        accumulate(scores, tile);
      }
      if (!more) break;
      if (located + kLatentKeys == kLocatedKeys) locate_keys({next + kLatentKeys, keys.end}, locate);
      if constexpr (kBuffers == 1) gpu::barrier();
      stager.finish(next_tile);
    }
    has_queries_ = true;
  }

  GPU_DEVICE void write(const Destination& to) {
    if (has_rows()) rows_.write(softmax_, warp_row(), {first_column(), kColumnStep}, to);
  }

 private:
  static GPU_DEVICE int warp_row() { return team_id() * kTile; }
  // A warp's d-th tile of channels starts at first_column() + d * kColumnStep. Each step asks again, or
  // compilers would keep every address and test that follows from it in a register.
  static GPU_DEVICE int first_column() { return (gpu::uniform(gpu::warp_id()) & (kTeamWarps - 1)) * kTile; }
  GPU_DEVICE bool has_rows() const { return warp_row() < rows_.count(); }
  GPU_DEVICE int depth() const { return batch_.q.width + q_rope_.width; }
  GPU_DEVICE int latent_dim() const { return batch_.output.out.width; }

  static GPU_DEVICE Entries entries(int buffer) {
    return {gpu::shared_memory<T>() + buffer * LatentTeams::kBufferNumbers};
  }

  static GPU_DEVICE gpu::Shared<int64_t> offsets() {
    return gpu::shared_memory<int64_t>() + LatentTeams::kOffsetsAt / 8;
  }

  // Where this lane's counterpart in `warp` leaves row r of its n-th tile of partial dot products.
  static GPU_DEVICE gpu::Shared<Four> partial_scores(int warp, int n, int r) {
    return gpu::shared_memory<Four>() + ((LatentTeams::kScoresAt + warp * LatentTeams::kScoreBytes) / 16 +
                                         (n * gpu::kTileRows + r) * gpu::kLanes + gpu::lane_id());
  }

  // One thread for each key of the next four tiles, so that the page table is rarely waited for.
  template <class Locate>
  static GPU_DEVICE void locate_keys(Span keys, Locate locate) {
    const int key = keys.begin + gpu::thread_id();
    if (gpu::thread_id() < kLocatedKeys)
      offsets().store(gpu::thread_id(), key < keys.end ? locate(key) : kNoRow);
  }

  // The products run over 64, 192 or all channels: a test before each would keep it from overlapping the
  // last.
  static GPU_DEVICE bool stops_at(int d, int width) { return (d == 1 || d == 3) && d * kColumnStep >= width; }

  GPU_DEVICE void clear_spare_columns() const {
    const int end = stops_at(1, depth()) ? kColumnStep : stops_at(3, depth()) ? 3 * kColumnStep : kMostEntry;
    const int first = gpu::ceil_div(depth(), kTile) * kTile;
    constexpr int kRows = kBuffers * kLatentKeys;
    constexpr int kApart = kChunk / Entries::kPiece;  // rows that are closer have a chunk in the same banks
    const int row = gpu::thread_id() * kApart % kRows + gpu::thread_id() * kApart / kRows % kApart;
    if (team_id() != 0) return;
    GPU_NO_UNROLL
    for (int i = gpu::thread_id(); i < (end - first) / kChunk * kRows; i += kTeamThreads)
      entries(0).store_chunk(row, first + i / kRows * kChunk, {});
  }

  GPU_DEVICE void stage_queries() const {
    if (team_id() != 0) return;
    rows_.template stage<kTeamThreads>(entries(kBuffers - 1), batch_.q);
    if (q_rope_.width > 0) rows_.template stage<kTeamThreads>(entries(kBuffers - 1), q_rope_, batch_.q.width);
  }

  GPU_DEVICE void take_queries(Entries tile) {
    if (!has_rows()) return;
    const int column = first_column();
    GPU_UNROLL
    for (int d = 0; d < kDepthTiles; ++d) {
      if (d * kColumnStep < depth() - column)
        q_[d] = gpu::load_left(tile.from(warp_row(), d * kColumnStep), 0, column);
    }
  }

  GPU_DEVICE void score_slice(LatentScores& scores, Entries tile) const {
    const int column = first_column();
    GPU_UNROLL
    for (int d = 0; d < kDepthTiles; ++d) {
      if (stops_at(d, depth())) break;
      GPU_UNROLL
      for (int n = 0; n < kKeyTiles; ++n) {
        gpu::multiply_add<T>(scores[n], q_[d],
                             gpu::load_right_transposed(tile.from(n * kTile, d * kColumnStep), 0, column));
      }
    }
  }

  static GPU_DEVICE void share_slice(const LatentScores& scores) {
    GPU_UNROLL
    for (int i = 0; i < kKeyTiles * gpu::kTileRows; ++i) {
      const int n = i / gpu::kTileRows;
      const int r = i % gpu::kTileRows;
      partial_scores(gpu::warp_id(), n, r).store(0, gpu::bit_cast<Four>(scores[n].at[r]));
    }
  }

  // The four slices are added in pairs, so every warp gets the same bits.
  static GPU_DEVICE void add_slices(LatentScores& scores) {
    GPU_UNROLL
    for (int i = 0; i < kKeyTiles * gpu::kTileRows; ++i) {
      const int n = i / gpu::kTileRows;
      const int r = i % gpu::kTileRows;
      const Four partner = partial_scores(gpu::warp_id() ^ 1, n, r).load(0);
      const Four third = partial_scores(gpu::warp_id() ^ 2, n, r).load(0);
      const Four fourth = partial_scores(gpu::warp_id() ^ 3, n, r).load(0);
      GPU_UNROLL
      for (int c = 0; c < gpu::kTileColumns; ++c)
        scores[n].at[r][c] = (scores[n].at[r][c] + partner.at[c]) + (third.at[c] + fourth.at[c]);
    }
  }

  GPU_DEVICE void accumulate(const LatentScores& weights, Entries tile) {
    const int column = first_column();
    gpu::Operand p[kKeyTiles];
    GPU_UNROLL
    for (int n = 0; n < kKeyTiles; ++n) p[n] = gpu::to_left<T>(weights[n]);
    GPU_UNROLL
    for (int d = 0; d < kValueTiles; ++d) {
      if (stops_at(d, latent_dim())) break;
      GPU_UNROLL
      for (int n = 0; n < kKeyTiles; ++n)
        gpu::multiply_add<T>(softmax_.out[d], p[n],
                             gpu::load_right(tile.from(n * kTile, d * kColumnStep), 0, column));
    }
  }

  const Batch& batch_;
  const Rows& q_rope_;
  const BlockRows<Keys>& rows_;
  bool has_queries_ = false;
  gpu::Operand q_[kDepthTiles] = {};
  OnlineSoftmax<kValueTiles> softmax_;
};

}  // namespace attncheck::optimized
