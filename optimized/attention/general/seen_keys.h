// Which keys a block's rows see. Two tables in shared memory answer that: one of the rows, with each one's
// reach, and one of the keys in each tile that is under way.
#pragma once

#include "optimized/attention/general/general_call.h"
#include "optimized/attention/score_tiles.h"

namespace attncheck::optimized {

// An entry of a tile. If no row of the block sees it, it has no key and no place, and is never loaded: it may
// hold NaN, which a weight of 0 would not cancel.
struct TileEntry {
  int key = -1;
  int position = 0;
  KeyPlace place;
};

// A block has at most kSize rows, and a tile has kSize entries.
template <int kSize>
class SeenKeys {
  static constexpr int kLiveTiles = 4;  // three are under way at a time

  struct alignas(16) Row {
    Span reach;
    int query;
    int member;  // of the GQA group
  };

 public:
  static constexpr int kSharedBytes = kSize * static_cast<int>(sizeof(Row) + 2 * kLiveTiles * sizeof(int));

  // Every thread of the block must call this. Rows past the last repeat it, but see nothing.
  GPU_DEVICE SeenKeys(const GeneralCall& call, const Sequence& sequence, PackedRows rows,
                      gpu::Shared<int> memory)
      : call_(call), sequence_(sequence), memory_(memory), count_(static_cast<int>(rows.end - rows.begin)) {
    if (call.by_pair.present()) first_pair_ = sequence.pairs_before();
    if (gpu::thread_id() < kSize) {
      const int64_t packed = rows.begin + gpu::min(gpu::thread_id(), count_ - 1);
      Row own{{}, static_cast<int>(packed / call.batch.group), static_cast<int>(packed % call.batch.group)};
      if (gpu::thread_id() < count_)
        own.reach = call.by_position.reach(call.batch, sequence.index, sequence.position_of_query(own.query));
      memory_.store(4 * gpu::thread_id(), own);
    }
    gpu::barrier();
  }

  GPU_DEVICE QueryHead query_head(int r, int kv_head) const {
    const Row own = row(r);
    return {own.query, kv_head * args().batch.group + own.member};
  }

  // What the tiles must cover: the places of the query's list, or else a range of keys.
  GPU_DEVICE Span places() const {
    const Span all = args().lists.present() ? Span{0, args().lists.places} : key_range();
    return {gpu::uniform(all.begin), gpu::uniform(all.end)};
  }

  // The page may be a load under way.
  GPU_DEVICE TileEntry find(int place, int kv_head) const {
    const ChosenLists& lists = args().lists;
    const int key =
        lists.present() ? lists.key_at(sequence_.first_token + row(0).query, kv_head, place) : place;
    const Span range = key_range();
    if (key < range.begin || key >= range.end) return {};
    const int position = sequence().position_of_key(key);
    if (!is_seen(key, position, kv_head)) return {};
    return {key, position, sequence().place_of(key)};
  }

  GPU_DEVICE void publish(int tile, int entry, const TileEntry& found) const {
    keys(tile).store(entry, found.key);
    keys(tile).store(kSize + entry, found.position);
  }

  GPU_DEVICE int position_of_entry(int tile, int entry) const { return keys(tile).load(kSize + entry); }

  // What the bias adds to each of a lane's logits, or -inf where the row does not see the key.
  // entry_of(column) is the entry of a key in the tile.
  template <class EntryOf>
  GPU_DEVICE gpu::Accumulator terms(int tile, int warp_row, int kv_head, EntryOf entry_of) const {
    const GeneralCall& call = args();
    gpu::Accumulator result;
    GPU_UNROLL
    for (int r = 0; r < gpu::kTileRows; ++r) {
      const Row own = row(warp_row + gpu::tile_row(r));
      GPU_UNROLL
      for (int c = 0; c < gpu::kTileColumns; ++c) {
        const int entry = entry_of(gpu::tile_column(c));
        result.at[r][c] = term(call, own, kv_head, keys(tile).load(entry), position_of_entry(tile, entry));
      }
    }
    return result;
  }

  GPU_DEVICE Sequence sequence() const { return {sequence_, args().batch}; }

 private:
  GPU_DEVICE const GeneralCall& args() const { return gpu::reload_args(call_); }
  GPU_DEVICE Row row(int r) const { return memory_.load<Row>(4 * r); }

  // The keys of a tile's entries, and then their positions.
  GPU_DEVICE gpu::Shared<int> keys(int tile) const {
    return memory_ + (4 + 2 * (tile & (kLiveTiles - 1))) * kSize;
  }

  // No row sees a key outside it. Without `positions`, each key inside is in some row's reach.
  GPU_DEVICE Span key_range() const {
    if (args().batch.positions.present) return {0, sequence_.keys};
    return {gpu::max(row(0).reach.begin, 0), gpu::min(row(count_ - 1).reach.end, sequence_.keys)};
  }

  GPU_DEVICE float term(const GeneralCall& call, const Row& own, int kv_head, int key, int position) const {
    if (key < 0 || position < own.reach.begin || position >= own.reach.end) return -gpu::kInf;
    if (!call.by_pair.present()) return 0;
    const int64_t pair =
        first_pair_ + int64_t{own.query} * Sequence(sequence_, call.batch).mask_stride() + key;
    return call.by_pair.term(kv_head * call.batch.group + own.member, pair);
  }

  GPU_DEVICE bool is_seen(int key, int position, int kv_head) const {
    const GeneralCall& call = args();
    if (!call.batch.positions.present && !call.by_pair.present()) return true;
    GPU_NO_UNROLL
    for (int r = count_ - 1; r >= 0; --r) {
      if (term(call, row(r), kv_head, key, position) != -gpu::kInf) return true;
    }
    return false;
  }

  const GeneralCall& call_;
  const Sequence& sequence_;
  gpu::Shared<int> memory_;
  int count_;
  int64_t first_pair_ = 0;  // of the request, in a row of the mask and of the bias
};

}  // namespace attncheck::optimized
