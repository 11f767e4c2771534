// `quantize` and `write_index_cache`. A group of lanes takes one block, and finds its amax by shuffles.
#include "core/indexer/quantize.h"
#include "optimized/common/call.h"
#include "optimized/gpu/launch.h"
#include "optimized/indexer/index_cache.h"

namespace attncheck::optimized {
namespace {

struct Quantize {
  static constexpr const char* kName = "quantize";
  static constexpr int kThreads = LaneGroup::kThreads;
  static constexpr int kSharedBytes = 0;

  LaneGroup group;
  Quantizer quantizer;
  Rows x;  // [T,blocks,block]
  ByteRows codes;
  Table<std::byte> scales;
  int64_t tokens;
  int64_t blocks;
  int64_t block_bytes;  // of codes

  GPU_DEVICE void operator()() const {
    const int64_t token = group.row() / blocks;
    const int64_t block = group.row() % blocks;
    const float scale = quantizer.block(group, x, x.offset(token, block), token < tokens ? x.width : 0, codes,
                                        codes.table.offset(token), block * block_bytes);
    if (token < tokens && group.column() == 0)
      quantizer.store_scale(scales.data, scales.offset(token, block), scale);
  }
};

struct WriteIndexCache {
  static constexpr const char* kName = "write_index_cache";
  static constexpr int kThreads = LaneGroup::kThreads;
  static constexpr int kSharedBytes = 0;

  LaneGroup group;
  Quantizer quantizer;
  Rows k;  // [T,blocks,block]
  IndexCacheWriter cache;
  int blocks;

  GPU_DEVICE void operator()() const {
    const int64_t token = group.row() / blocks;
    const auto block = static_cast<int>(group.row() % blocks);
    const Slots::Place place = cache.slots(token);
    const int width = place.page >= 0 ? k.width : 0;
    float values[kChunk] = {};
    float amax = 0;
    for (int c = group.column(); c < width; c += group.width()) {
      k.load_chunk(k.offset(token, block), c, values);
      amax = gpu::max(amax, chunk_amax(values));
    }
    const Quantizer::Scale scale = quantizer.stored_scale(group.reduce(amax, gpu::Max{}));
    for (int c = group.column(); c < width; c += group.width()) {
      if (width > group.width()) k.load_chunk(k.offset(token, block), c, values);
      cache.store_codes(place, block * width + c, quantizer.codes(values, scale.divisor));
    }
    if (place.page >= 0 && group.column() == 0) cache.store_scale(place, scale.stored, block);
  }
};

void run_quantize(const Call& call) {
  const auto args = QuantizeArgs::read(call.inputs, call.params);
  const Tensor x = in_blocks(args.x, args.block);
  const Quantize kernel{LaneGroup(args.block),
                        Quantizer(args.scaling),
                        rows_of(x),
                        ByteRows(call.outputs.at("codes")),
                        Table<std::byte>(call.outputs.at("scales")),
                        args.tokens(),
                        args.blocks(),
                        args.scaling.code_bytes(args.block)};
  gpu::launch(kernel, kernel.group.grid(args.tokens() * args.blocks()), call.stream);
}

void run_write_index_cache(const Call& call) {
  const auto args = WriteIndexCacheArgs::read(call.inputs, call.params);
  const WriteIndexCache kernel{LaneGroup(args.cache.block()),
                               Quantizer(args.scaling),
                               rows_of(in_blocks(args.k, args.cache.block())),
                               {args.cache, args.mapping},
                               static_cast<int>(args.cache.blocks())};
  gpu::launch(kernel, kernel.group.grid(kernel.cache.slots.count * kernel.blocks), call.stream);
}

}  // namespace

Launcher quantize_launcher() {
  return {"quantize", R"({"supports": {"block": {"multiple_of": 8}, "mxfp4": "any", "alignment": 8}})",
          run_quantize};
}

Launcher write_index_cache_launcher() {
  return {"write_index_cache",
          R"({"supports": {
    "head_dim": {"multiple_of": 8}, "mxfp4": "any", "layout": "any", "reserved_slot": "any", "alignment": 8
  }})",
          run_write_index_cache};
}

}  // namespace attncheck::optimized
