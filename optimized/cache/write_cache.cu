// `write_kv_cache` and `write_mla_cache`, in one launch each.
#include "core/cache/write_cache.h"

#include "optimized/cache/kv_stores.h"
#include "optimized/cache/store_entry.h"
#include "optimized/common/call.h"
#include "optimized/gpu/launch.h"

namespace attncheck::optimized {
namespace {

// K or V; or a latent or its rotary numbers.
struct RowPart {
  static constexpr const char* kName = "write_cache";

  Rows rows;   // [T,heads,width]
  Rows cache;  // [pages,P,heads,width]
  Reals scale;
  int64_t chunks;  // of one token

  explicit RowPart(const CachePart& part)
      : rows(rows_of(part.rows)),
        cache(part.cache.view()),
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
template <class Part>
struct WriteCache {
  static constexpr const char* kName = Part::kName;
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

// One lane for every eight numbers of an entry. Each token starts a new group of lanes.
struct WritePacked {
  static constexpr const char* kName = "write_packed_cache";
  static constexpr int kThreads = LaneGroup::kThreads;
  static constexpr int kSharedBytes = 0;

  Rows latent;
  Rows rope;
  Slots slots;
  EntryStore store;
  int64_t lanes;  // of one token

  GPU_DEVICE void operator()() const {
    const int64_t index = int64_t{gpu::block_x()} * kThreads + gpu::thread_id();
    const int64_t token = index / lanes;
    const int column = static_cast<int>(index % lanes) * kChunk;
    const Slots::Place place = column < latent.width + rope.width ? slots(token) : Slots::Place{-1, 0};
    float values[kChunk] = {};
    if (place.page >= 0 && column < latent.width) {
      latent.load_chunk(latent.offset(token, 0), column, values);
    } else if (place.page >= 0) {
      rope.load_chunk(rope.offset(token, 0), column - latent.width, values);
    }
    store(place, column, values);
  }
};

// A group of lanes for each block of numbers. The grid's y is 0 for K, and 1 for V.
struct WriteScaled {
  static constexpr const char* kName = "write_scaled_cache";
  static constexpr int kThreads = LaneGroup::kThreads;
  static constexpr int kSharedBytes = 0;

  ScaledPart k;
  ScaledPart v;
  Slots slots;
  Quantizer quantizer;

  GPU_DEVICE void operator()() const {
    if (gpu::block_y() == 0) {
      k.write(slots, quantizer);
    } else {
      v.write(slots, quantizer);
    }
  }
};

template <class Part>
void write_parts(const CachePart& first, const CachePart& second, const SlotMapping& mapping, void* stream) {
  const WriteCache<Part> kernel{Part(first), Part(second), Slots(mapping, first.page_size()),
                                Fp8Encoder(first.code_type())};
  const int64_t threads = kernel.slots.count * (kernel.first.chunks + kernel.second.chunks);
  gpu::launch(kernel, {ceil_div(threads, WriteCache<Part>::kThreads)}, stream);
}

void run_kv(const Call& call) {
  const auto args = WriteKvCacheArgs::read(call.inputs, call.params);
  if (args.form().has_stripes()) {
    write_parts<StripedPart>(args.k, args.v, args.mapping, call.stream);
  } else if (args.form().has_scales()) {
    const WriteScaled kernel{ScaledPart(args.k), ScaledPart(args.v), Slots(args.mapping, args.page_size()),
                             Quantizer(args.k.scaling())};
    const int64_t tokens = kernel.slots.count;
    gpu::launch(kernel, {std::max(kernel.k.grid(tokens).x, kernel.v.grid(tokens).x), 2}, call.stream);
  } else {
    write_parts<RowPart>(args.k, args.v, args.mapping, call.stream);
  }
}

void run_mla(const Call& call) {
  const auto args = WriteMlaCacheArgs::read(call.inputs, call.params);
  if (!args.packed()) {
    const std::vector<CachePart> parts = args.parts();
    write_parts<RowPart>(parts[0], parts[1], args.mapping, call.stream);
    return;
  }
  const PackedEntry entry = args.entry();
  const WritePacked kernel{rows_of(args.latent), rows_of(args.k_rope), Slots(args.mapping, args.page_size()),
                           EntryStore(entry, args.scaling, args.kv_cache),
                           round_up(entry.latent_dim + entry.rope_dim, entry.block()) / kChunk};
  gpu::launch(kernel, {ceil_div(kernel.slots.count * kernel.lanes, WritePacked::kThreads)}, call.stream);
}

}  // namespace

Launcher write_kv_cache_launcher() {
  return {"write_kv_cache",
          R"({"supports": {
    "head_dim": {"multiple_of": 8}, "head_dim_v": {"multiple_of": 8}, "reserved_slot": "any", "alignment": 8,
    "kv_format": "any", "token_dtype": "any", "scale_dtype": "any", "swizzle_v": "any", "cache_layout": "any"
  }})",
          run_kv};
}

Launcher write_mla_cache_launcher() {
  return {"write_mla_cache",
          R"({"supports": {
    "latent_dim": {"multiple_of": 8}, "rope_dim": {"multiple_of": 8}, "reserved_slot": "any", "alignment": 8,
    "cache_format": "any"
  }})",
          run_mla};
}

}  // namespace attncheck::optimized
