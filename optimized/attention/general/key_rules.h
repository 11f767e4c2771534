// The rules that say which keys a row sees, and the bias. Each has its own small class.
#pragma once

#include "optimized/attention/batch.h"

namespace attncheck::optimized {

// An index tensor whose entries may be any number, so that the low half of an int64 is not enough.
struct ClampedIndices {
  Table<const std::byte> table;
  bool wide = false;

  explicit ClampedIndices(const std::optional<Tensor>& tensor)
      : table(tensor), wide(tensor && tensor->dtype == DType::i64) {}

  // The entry, held to the range from -1 to kUnbounded.
  GPU_DEVICE int operator()(int64_t i, int64_t j, int64_t k) const {
    const int64_t at = table.offset(i, j, k);
    const int64_t value = wide ? table.data.load<int64_t>(at) : table.data.load<int32_t>(at);
    return static_cast<int>(gpu::min<int64_t>(gpu::max<int64_t>(value, -1), kUnbounded));
  }
};

// The windows, `causal`, chunks and spans. Each leaves a query a range of positions that holds its own, so
// together they leave it one range, its reach. Neither end of that falls as the query's position rises.
struct PositionRules {
  ClampedIndices spans;  // [B,m,2]
  int span_count;
  Divisor by_chunk;
  bool has_chunks;
  int keys_back;  // in the earlier chunks that are seen

  explicit PositionRules(const AttentionArgs& args)
      : spans(args.spans),
        span_count(args.spans ? static_cast<int>(args.spans->shape[1]) : 0),
        by_chunk(args.chunk),
        has_chunks(args.chunk > 0),
        keys_back(static_cast<int>(args.chunk * args.chunks_back)) {}

  GPU_DEVICE Span reach(const Batch& batch, int request, int position) const {
    Span seen{position - batch.window_left, position + batch.window_right + 1};
    if (has_chunks) {
      const int start = position < 0 ? -by_chunk.value() : position - by_chunk.remainder(position);
      seen = {gpu::max(seen.begin, start - keys_back), gpu::min(seen.end, start + by_chunk.value())};
    }
    GPU_NO_UNROLL
    for (int s = 0; s < span_count && position >= 0; ++s) {
      const int first = spans(request, s, 0);
      const int last = spans(request, s, 1);
      if (first < last && first <= position && position <= last)
        seen = {gpu::min(seen.begin, first), gpu::max(seen.end, last + 1)};
    }
    return seen;
  }
};

// The mask and the bias, which have an entry for each pair of a query and a key.
struct PairRules {
  Table<const uint8_t> mask;  // [H,pairs], broadcast
  Reals bias;                 // likewise

  explicit PairRules(const AttentionArgs& args) : mask(args.custom_mask), bias(args.bias) {
    if (!args.has_head_mask()) std::swap(mask.strides[0], mask.strides[1]);
    if (!args.has_head_bias()) bias.table.strides[0] = 0;
  }

  GPU_DEVICE bool present() const { return mask.present || bias.table.present; }

  // What is added to the logit, or -inf if the key is hidden.
  GPU_DEVICE float term(int head, int64_t pair) const {
    return mask.present && mask(head, pair) == 0 ? -gpu::kInf : bias.value_or(0, head, pair);
  }
};

// A query's list of blocks, laid out as one run of places in which each entry takes `pitch`.
struct ChosenLists {
  ClampedIndices blocks;  // [T,Hk,k], broadcast
  Divisor pitch;
  int block;
  int places = 0;

  // Blocks that fill a tile start one. So no key's place in its tile depends on `capacity`, the most keys
  // that a request could have.
  ChosenLists(const AttentionArgs& args, int64_t capacity, int tile_keys)
      : blocks(args.chosen), block(static_cast<int>(args.chosen_block)) {
    if (!args.chosen) return;
    if (!args.has_head_lists()) blocks.table.strides[1] = 0;
    pitch = Divisor(block < tile_keys ? block : round_up(std::min<int64_t>(block, capacity + 1), tile_keys));
    if (args.chosen->shape[2] * pitch.value() > kUnbounded)
      throw gpu::Unsupported("a list in chosen must have room for at most 2^30 keys");
    places = static_cast<int>(args.chosen->shape[2]) * pitch.value();
  }

  GPU_HOST_DEVICE bool present() const { return blocks.table.present; }

  // The key at a place, or -1. It may lie past the request's end.
  GPU_DEVICE int key_at(int token, int kv_head, int place) const {
    if (place >= places || pitch.remainder(place) >= block) return -1;
    const int entry = blocks(token, kv_head, pitch.quotient(place));
    return entry < 0 ? -1 : entry * block + pitch.remainder(place);
  }
};

}  // namespace attncheck::optimized
