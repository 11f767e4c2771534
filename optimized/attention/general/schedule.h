// Which rows, KV heads and keys each block of the general kernel takes, and each of its warps.
#pragma once

#include "optimized/attention/batch.h"

namespace attncheck::optimized {

// Each warp of a block has 16 rows, and a tile has 16 keys for each warp.
constexpr int general_warps(int width) { return width <= 128 ? 4 : 2; }

// Either the warps have different rows, and each takes all keys of a tile. Or they have the same 16 rows, and
// each takes 16 keys of a tile: 2^key_bits warps in each of 2^head_bits neighbouring KV heads.
//
// A tile's entries, which are pairs of a key and a KV head, are numbered with the head running fastest. Its
// rows in shared memory have the key running fastest.
struct WarpRoles {
  int head_bits = 0;
  int key_bits = 0;

  GPU_HOST_DEVICE bool share_rows() const { return head_bits + key_bits > 0; }
  GPU_HOST_DEVICE int block_rows(int warps) const { return share_rows() ? gpu::kTile : warps * gpu::kTile; }

  // The warps that differ only in their keys are a team, with one tile of Q and one result.
  GPU_DEVICE int team_of(int warp) const { return warp >> key_bits; }
  GPU_DEVICE int head_of(int team) const { return share_rows() ? team : 0; }
  GPU_DEVICE int first_row_of(int team) const { return share_rows() ? 0 : team * gpu::kTile; }

  GPU_DEVICE int entry_of(int tile_row) const {
    if (head_bits == 0) return tile_row;
    const int keys = gpu::kTile << key_bits;
    return (tile_row & (keys - 1)) << head_bits | tile_row >> key_bits >> 4;
  }
};

enum class RowTiling : uint8_t {
  prefill,  // the packed rows of each request with at least `queries`
  decode,   // those of each request with at most `queries`
  by_query  // the rows of each query by themselves, since it has its own list of keys
};

struct PackedRows {
  int64_t begin;
  int64_t end;
};

// Grid: (row tile and group of KV heads, split).
struct Schedule {
  RowTiling tiling = RowTiling::prefill;
  WarpRoles roles;
  Divisor queries;
  Divisor row_tiles;  // of a request in decode, or of a query
  Divisor head_groups;
  int64_t tiles = 0;

  int splits = 1;       // if there are several, each writes a partial state, even if it has no keys
  int least_keys = 0;   // in a split
  bool packed = false;  // partial states are stored by token; otherwise `queries` are kept for each request
  States partials;

  // As in Prefill, there is room for a last, partial tile in each request that can be long enough.
  GPU_HOST_DEVICE int64_t tiles_before(int group, int block_rows, int request, int first_token) const {
    if (tiling == RowTiling::prefill)
      return int64_t{first_token} * group / block_rows + gpu::min(request, queries.quotient(first_token));
    return int64_t{tiling == RowTiling::decode ? request : first_token} * row_tiles.value();
  }

  // Late causal tiles take longest, so they start first.
  GPU_DEVICE int tile() const { return static_cast<int>(tiles) - 1 - head_groups.quotient(gpu::block_x()); }
  GPU_DEVICE int first_kv_head() const { return head_groups.remainder(gpu::block_x()) << roles.head_bits; }

  template <int kWarps>
  GPU_DEVICE int request(const Batch& batch) const {
    if (tiling == RowTiling::decode) return row_tiles.quotient(tile());
    return last_request_where(batch, [&](int tried) {
      return tiles_before(batch.group, kWarps * gpu::kTile, tried, batch.cu_seqlens_q(tried)) <= tile();
    });
  }

  // They are none if the block has no work.
  template <int kWarps>
  GPU_DEVICE PackedRows rows(const Batch& batch, const Sequence& sequence) const {
    const auto own = static_cast<int>(
        tile() - tiles_before(batch.group, kWarps * gpu::kTile, sequence.index, sequence.first_token));
    PackedRows all{0, takes(sequence) ? sequence.rows() : 0};
    if (tiling == RowTiling::by_query) {
      all.begin = int64_t{row_tiles.quotient(own)} * batch.group;
      all.end = gpu::min(all.end, all.begin + batch.group);
    }
    const int size = roles.block_rows(kWarps);
    const int64_t begin =
        all.begin + int64_t{tiling == RowTiling::by_query ? row_tiles.remainder(own) : own} * size;
    return {begin, gpu::min(begin + size, all.end)};
  }

  GPU_DEVICE bool takes(const Sequence& sequence) const {
    if (tiling == RowTiling::by_query) return true;
    return tiling == RowTiling::decode ? sequence.queries <= queries.value()
                                       : sequence.queries >= queries.value();
  }

  // This block's share of the tiles, of 2^tile_bits places each, that cover `places`. Tiles start at
  // multiples of their size, so a key's place in its tile does not depend on the block's rows.
  GPU_DEVICE Span tiles_of_split(Span places, int tile_bits) const {
    if (places.begin >= places.end) return {0, 0};
    const Span all{places.begin >> tile_bits, ((places.end - 1) >> tile_bits) + 1};
    const int size = gpu::max(gpu::ceil_div(all.end - all.begin, splits), least_keys >> tile_bits);
    const int begin = gpu::min(all.begin + gpu::block_y() * size, all.end);
    return {begin, gpu::min(begin + size, all.end)};
  }

  GPU_DEVICE int64_t first_partial(const Sequence& sequence) const {
    return packed ? sequence.first_token : int64_t{sequence.index} * queries.value();
  }
};

// Grid: (request, KV head, query). A block takes every `query_step`-th query.
struct MergeGeneralSplits {
  static constexpr const char* kName = "merge_general_splits";
  static constexpr int kThreads = 128;
  static constexpr int kSharedBytes = 0;
  static constexpr int kChannels = 4;  // of a thread

  Batch batch;
  Schedule schedule;
  int query_step;

  GPU_DEVICE void operator()() const {
    const Sequence sequence(batch, gpu::block_x());
    if (!schedule.takes(sequence)) return;
    const int parts = batch.output.out.width / kChannels;
    for (int query = gpu::block_z(); query < sequence.queries; query += query_step) {
      for (int i = gpu::thread_id(); i < batch.group * parts; i += kThreads) {
        merge_chunk<kChannels>(schedule.partials, schedule.first_partial(sequence) + query, schedule.splits,
                               batch.output, sequence.first_token + query,
                               gpu::block_y() * batch.group + i / parts, i % parts * kChannels);
      }
    }
  }
};

}  // namespace attncheck::optimized
