// `write_kv_cache` and `write_mla_cache`, in one launch each.
#include "core/cache/write_cache.h"

#include "optimized/common/call.h"
#include "optimized/common/store_codes.h"
#include "optimized/gpu/launch.h"

namespace attncheck::optimized {
namespace {

// K or V; or a latent or its rotary numbers.
struct Part {
  Rows rows;   // [T,heads,width]
  Rows cache;  // [pages,P,heads,width]
  Reals scale;
  int64_t chunks;  // of one token

  explicit Part(const CachePart& part)
      : rows(rows_of(part.rows)),
        cache(part.cache),
        scale(part.scale),
        chunks(part.heads() * part.width() / kChunk) {}

  GPU_DEVICE void write(int64_t token, int chunk, Slots::Place place, const Fp8Encoder& encode) const {
    const int head = chunk * kChunk / rows.width;
    const int column = chunk * kChunk % rows.width;
    const int64_t from = rows.offset(token, head);
    const int64_t to = cache.offset(place.page, place.offset, head);
    if (cache.dtype == rows.dtype) {
      const int size = rows.dtype == DType::f32 ? 4 : 2;
      for (int byte = column * size; byte < (column + kChunk) * size; byte += 16)
        cache.data.store(to + byte, rows.data.load<gpu::Words<4>>(from + byte));
    } else {
      float values[kChunk];
      rows.load_chunk(from, column, values);
      cache.data.store(to + column, encode(values, scale.value_or(1, head)));
    }
  }
};

// One thread for every eight numbers of the two parts.
struct WriteCache {
  static constexpr const char* kName = "write_cache";
  static constexpr int kThreads = 128;
  static constexpr int kSharedBytes = 0;

  Part first;
  Part second;
  Slots slots;
  Fp8Encoder encode;

  GPU_DEVICE void operator()() const {
    const int64_t index = int64_t{gpu::block_x()} * kThreads + gpu::thread_id();
    const int64_t token = index / (first.chunks + second.chunks);
    const auto chunk = static_cast<int>(index % (first.chunks + second.chunks));
    const Slots::Place place = slots(token);
    if (place.page < 0) return;
    if (chunk < first.chunks) {
      first.write(token, chunk, place, encode);
    } else {
      second.write(token, chunk - static_cast<int>(first.chunks), place, encode);
    }
  }
};

// A group of 16 lanes for each block of a token's latent, and one more for its rotary numbers.
struct WritePacked {
  static constexpr const char* kName = "write_packed_cache";
  static constexpr int kThreads = LaneGroup::kThreads;
  static constexpr int kSharedBytes = 0;

  LaneGroup group;
  Quantizer quantizer;
  Rows latent;  // [T,blocks,128]
  Rows rope;
  ByteRows cache;
  Slots slots;
  int64_t blocks;
  int64_t scales_offset;
  int64_t rope_offset;

  GPU_DEVICE void operator()() const {
    const int64_t token = group.row() / (blocks + 1);
    const int64_t block = group.row() % (blocks + 1);
    const Slots::Place place = slots(token);
    const int64_t entry = cache.table.offset(place.page, place.offset);
    const bool quantizes = place.page >= 0 && block < blocks;
    const float scale = quantizer.block(group, latent, latent.offset(token, block),
                                        quantizes ? latent.width : 0, cache, entry, block * latent.width);
    if (quantizes && group.column() == 0) cache.table.data.store(entry + scales_offset + block * 4, scale);
    if (place.page >= 0 && block == blocks) write_rope(token, entry);
  }

  GPU_DEVICE void write_rope(int64_t token, int64_t entry) const {
    for (int column = group.column(); column < rope.width; column += group.width()) {
      float v[kChunk];
      rope.load_chunk(rope.offset(token, 0), column, v);
      GPU_UNROLL
      for (int i = 0; i < kChunk; i += 4) {
        cache.store(entry, rope_offset + 2 * (column + i),
                    {{gpu::pack<gpu::BF16>(v[i], v[i + 1]), gpu::pack<gpu::BF16>(v[i + 2], v[i + 3])}});
      }
    }
  }
};

void write_parts(const CachePart& first, const CachePart& second, const SlotMapping& mapping, void* stream) {
  const WriteCache kernel{Part(first), Part(second), Slots(mapping, first.page_size()),
                          Fp8Encoder(first.cache.dtype)};
  const int64_t threads = kernel.slots.count * (kernel.first.chunks + kernel.second.chunks);
  gpu::launch(kernel, {ceil_div(threads, WriteCache::kThreads)}, stream);
}

void run_kv(const Call& call) {
  const auto args = WriteKvCacheArgs::read(call.inputs, call.params);
  write_parts(args.k, args.v, args.mapping, call.stream);
}

void run_mla(const Call& call) {
  const auto args = WriteMlaCacheArgs::read(call.inputs, call.params);
  if (!args.packed()) {
    const std::vector<CachePart> parts = args.parts();
    write_parts(parts[0], parts[1], args.mapping, call.stream);
    return;
  }
  const PackedEntry entry = args.entry();
  const Tensor latent = in_blocks(args.latent, PackedEntry::kBlock);
  const WritePacked kernel{LaneGroup(PackedEntry::kBlock),
                           Quantizer(args.scaling),
                           rows_of(latent),
                           rows_of(args.k_rope),
                           ByteRows(args.kv_cache),
                           Slots(args.mapping, args.page_size()),
                           entry.blocks(),
                           entry.scales_offset(),
                           entry.rope_offset()};
  gpu::launch(kernel, kernel.group.grid(kernel.slots.count * (entry.blocks() + 1)), call.stream);
}

}  // namespace

Launcher write_kv_cache_launcher() {
  return {"write_kv_cache",
          R"({"supports": {
    "head_dim": {"multiple_of": 8}, "head_dim_v": {"multiple_of": 8}, "reserved_slot": "any", "alignment": 8
  }})",
          run_kv};
}

Launcher write_mla_cache_launcher() {
  return {"write_mla_cache",
          R"({"supports": {
    "latent_dim": {"multiple_of": 8}, "rope_dim": {"multiple_of": 8}, "reserved_slot": "any", "alignment": 8
  }})",
          run_mla};
}

}  // namespace attncheck::optimized
