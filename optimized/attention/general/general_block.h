// The flash loop of the general kernel. A warp takes 16 rows and 16 keys at a step, and skips a step in which
// no row sees a key. While it works on one tile, the next is loaded, and the keys of the one after are found.
#pragma once

#include "optimized/attention/block_rows.h"
#include "optimized/attention/general/seen_keys.h"
#include "optimized/attention/general/stored_tiles.h"
#include "optimized/gpu/registers.h"

namespace attncheck::optimized {

// kWidth is the most that a head may have.
template <class T, int kWidth>
class GeneralBlock {
  static constexpr int kTile = gpu::kTile;
  static constexpr int kWidthTiles = kWidth / kTile;

 public:
  static constexpr int kWarps = general_warps(kWidth);
  static constexpr int kThreads = kWarps * gpu::kLanes;

 private:
  static constexpr int kEntries = kWarps * kTile;
  using Tiles = StoredTiles<T, kWidth, kEntries, kThreads>;
  using Seen = SeenKeys<kEntries>;
  using Softmax = OnlineSoftmax<kWidthTiles>;

  // Q passes through the tiles' memory into registers, if it takes at most 32. Otherwise it lies beside them.
  static constexpr bool kQueriesInRegisters = kWidthTiles * sizeof(gpu::Operand) <= 32 * 4;
  static constexpr int kQueryBytes = kQueriesInRegisters ? 0 : kEntries * kWidth * 2;
  static constexpr int kQueriesAt = kQueriesInRegisters ? 0 : gpu::ceil_div(Tiles::kSharedBytes, 128) * 128;
  static constexpr int kSeenAt = gpu::max(Tiles::kSharedBytes, kQueriesAt + kQueryBytes);
  static_assert((kWarps - 1) * Softmax::kSharedFloats * 4 <= kSeenAt, "room for the warps' states");

 public:
  static constexpr int kSharedBytes = kSeenAt + Seen::kSharedBytes;

  GPU_DEVICE GeneralBlock(const GeneralCall& call, const Sequence& sequence, PackedRows rows)
      : call_(call),
        sequence_(sequence),
        rows_(call.batch, sequence, gpu::per_lane(kv_head()), rows.begin, rows.end),
        seen_(call, sequence, rows, gpu::shared_memory<int>() + kSeenAt / 4),
        tiles_(call) {}

  GPU_DEVICE void attend() {
    const Span own = args().schedule.tiles_of_split(seen_.places(), tile_bits());
    if (own.begin >= own.end) return;
    load_queries();
    GPU_NO_UNROLL
    for (int tile = own.begin - 2; tile < own.end; ++tile) {
      const bool loads_next = tile + 1 >= own.begin && tile + 1 < own.end;
      const bool finds_key = gpu::thread_id() < kEntries && tile + 2 < own.end;
      typename Tiles::Loads loads;
      if (loads_next) tiles_.start(tile + 1, loads);
      const TileEntry found = finds_key ? find_key(tile + 2) : TileEntry{};
      if (tile >= own.begin) take_steps(tile);
      if (finds_key) publish_key(tile + 2, found);
      if constexpr (!gpu::kAsyncCopies) gpu::barrier();  // all warps are done with the only buffer
      if (loads_next) tiles_.finish(tile + 1, loads);
      gpu::barrier();
    }
    if (args().schedule.roles.key_bits > 0) gather_team();
  }

  GPU_DEVICE void write() {
    if (!leads_team() || warp_row() >= rows_.count()) return;
    if (tiles_.cache(kValuePart).scales.present()) {
      for_each_score(softmax_.out,
                     [](float& sum, int /*r*/, int /*column*/) { sum *= 1 / kScaledSumFactor; });
    }
    const Schedule& schedule = args().schedule;
    const bool alone = schedule.splits == 1;
    rows_.write(softmax_, warp_row(), {0, kTile},
                {alone ? args().batch.output : schedule.partials,
                 alone ? sequence_.first_token : schedule.first_partial(sequence_), split_,
                 /*with_sink=*/split_ == 0});
  }

 private:
  // What LogitTransforms asks of a Sequence, for the 16 keys of a step.
  struct StepPositions {
    const Seen& seen;
    const KeyStep<kWidth>& keys;
    int tile;
    int index;

    GPU_DEVICE int position_of_query(int query) const { return seen.sequence().position_of_query(query); }
    GPU_DEVICE int position_of_key(int key) const { return seen.position_of_entry(tile, keys.entry(key)); }
  };

  GPU_DEVICE const GeneralCall& args() const { return gpu::reload_args(call_); }
  GPU_DEVICE WarpRoles roles() const { return args().schedule.roles; }
  GPU_DEVICE int team() const { return roles().team_of(warp_); }
  GPU_DEVICE bool leads_team() const { return team() << roles().key_bits == warp_; }
  GPU_DEVICE int warp_row() const { return roles().first_row_of(team()); }
  GPU_DEVICE int kv_head() const { return args().schedule.first_kv_head() + roles().head_of(team()); }

  // The base-2 logarithm of a tile's keys in one KV head.
  GPU_DEVICE int tile_bits() const {
    constexpr int kEntryBits = kEntries == 64 ? 6 : 5;
    static_assert(kEntries == 1 << kEntryBits);
    return kEntryBits - roles().head_bits;
  }

  // Each team has 16 rows of this.
  static GPU_DEVICE gpu::SharedMatrix<T, kWidth> queries() {
    return {gpu::shared_memory<T>() + kQueriesAt / 2};
  }

  static GPU_DEVICE gpu::Operand load_query_tile(int team, int d) {
    return gpu::load_left(queries().from(team * kTile, 0), 0, d * kTile);
  }

  GPU_DEVICE void load_queries() {
    const Rows& q = args().batch.q;
    stage_rows<kThreads>(queries(), q, kEntries >> roles().key_bits, [&](int r) {
      const int row = roles().first_row_of(r / kTile) + r % kTile;
      const QueryHead own =
          seen_.query_head(row, args().schedule.first_kv_head() + roles().head_of(r / kTile));
      return row < rows_.count() ? q.offset(sequence_.first_token + own.query, own.head) : kNoRow;
    });
    gpu::wait_copies<0>();
    gpu::barrier();
    if constexpr (kQueriesInRegisters) {  // the loop's first turn ends with a barrier, and loads no tile
      const int own_team = team();
      GPU_UNROLL
      for (int d = 0; d < kWidthTiles; ++d) {
        if (d * kTile < q.width) q_[d] = load_query_tile(own_team, d);
      }
    }
  }

  // Thread e finds entry e of a tile.
  GPU_DEVICE int head_of_entry() const {
    return args().schedule.first_kv_head() + (gpu::thread_id() & ((1 << roles().head_bits) - 1));
  }

  GPU_DEVICE TileEntry find_key(int tile) const {
    return seen_.find((tile << tile_bits()) + (gpu::thread_id() >> roles().head_bits), head_of_entry());
  }

  GPU_DEVICE void publish_key(int tile, const TileEntry& found) const {
    seen_.publish(tile, gpu::thread_id(), found);
    tiles_.publish(tile, gpu::thread_id(), found.place, head_of_entry());
  }

  GPU_DEVICE void take_steps(int tile) {
    const bool takes_one = roles().share_rows();
    GPU_NO_UNROLL
    for (int i = 0; i < (takes_one ? 1 : kWarps); ++i) {
      const int step = takes_one ? warp_ : i;
      const KeyStep<kWidth> keys = tiles_.step(kKeyPart, tile, step * kTile);
      const gpu::Accumulator terms =
          seen_.terms(tile, warp_row(), kv_head(), [&](int key) { return keys.entry(key); });
      if (hides_all(terms)) continue;
      gpu::Accumulator scores[1] = {score_keys(keys)};
      form_logits(scores, terms, {seen_, keys, tile, sequence_.index});
      softmax_.update(scores);
      accumulate(scores[0], tiles_.step(kValuePart, tile, step * kTile));
    }
  }

  static GPU_DEVICE bool hides_all(const gpu::Accumulator& terms) {
    bool sees = false;
    GPU_UNROLL
    for (int i = 0; i < gpu::kTileRows * gpu::kTileColumns; ++i)
      sees |= terms.at[i / gpu::kTileColumns][i % gpu::kTileColumns] != -gpu::kInf;
    return gpu::ballot(sees) == 0;
  }

  GPU_DEVICE gpu::Accumulator score_keys(const KeyStep<kWidth>& keys) const {
    const auto query = [&](int d) {
      return kQueriesInRegisters ? q_[d % kHeldTiles] : load_query_tile(team(), d);
    };
    return multiply_keys<T>(query, keys, tiles_.cache(kKeyPart));
  }

  // Turns dot products into base-2 logits, with -inf for what a row does not see.
  GPU_DEVICE void form_logits(gpu::Accumulator (&scores)[1], const gpu::Accumulator& terms,
                              const StepPositions& positions) const {
    rows_.apply_scale(scores);
    const auto row_of = [&](int r) { return seen_.query_head(warp_row() + gpu::tile_row(r), kv_head()); };
    args().batch.transforms.apply(scores, positions, row_of, 0, kTile);
    GPU_UNROLL
    for (int i = 0; i < gpu::kTileRows * gpu::kTileColumns; ++i) {
      const float term = terms.at[i / gpu::kTileColumns][i % gpu::kTileColumns];
      float& logit = scores[0].at[i / gpu::kTileColumns][i % gpu::kTileColumns];
      logit = term == -gpu::kInf ? term : logit + term * kLog2E;
    }
  }

  GPU_DEVICE void accumulate(const gpu::Accumulator& weights, const KeyStep<kWidth>& values) {
    const StoredCache& cache = tiles_.cache(kValuePart);
    if (cache.scales.present()) {
      add_scaled_values(softmax_.out, weights, values, cache);
    } else {
      add_plain_values<T>(softmax_.out, weights, values, cache.codes.width);
    }
  }

  // Leaves a team's whole state in its first warp, always added up in the same order.
  GPU_DEVICE void gather_team() {
    const auto buffer = [](int warp) {
      return gpu::shared_memory<float>() + (warp - 1) * Softmax::kSharedFloats;
    };
    if (!leads_team()) softmax_.hand_over(buffer(warp_));
    gpu::barrier();
    GPU_NO_UNROLL
    for (int other = 1; leads_team() && other < 1 << roles().key_bits; ++other)
      softmax_.take_over(buffer(warp_ + other));
  }

  static constexpr int kHeldTiles = kQueriesInRegisters ? kWidthTiles : 1;

  const GeneralCall& call_;
  const Sequence& sequence_;
  int warp_ = gpu::uniform(gpu::warp_id());
  int split_ = gpu::per_lane(gpu::block_y());
  BlockRows<Sequence> rows_;
  Seen seen_;
  Tiles tiles_;
  gpu::Operand q_[kHeldTiles] = {};
  Softmax softmax_;
};

template <class T, int kWidth>
struct GeneralAttention {
  using Block = GeneralBlock<T, kWidth>;
  static constexpr const char* kName = "general_attention";
  static constexpr int kThreads = Block::kThreads;
  static constexpr int kSharedBytes = Block::kSharedBytes;
  static constexpr int kResidentBlocks = 1;  // shared memory is the limit, so registers need none

  GeneralCall call;

  GPU_DEVICE void operator()() const {
    const Sequence sequence(call.batch, call.schedule.request<Block::kWarps>(call.batch));
    const PackedRows rows = call.schedule.rows<Block::kWarps>(call.batch, sequence);
    if (rows.begin >= rows.end) return;
    const Sequence held(call.batch, gpu::per_lane(sequence.index));
    Block block(call, held, {gpu::per_lane(rows.begin), gpu::per_lane(rows.end)});
    block.attend();
    block.write();
  }
};

}  // namespace attncheck::optimized
