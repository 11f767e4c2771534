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
  Table<float> scales;
  int64_t tokens;
  int64_t blocks;

  GPU_DEVICE void operator()() const {
    const int64_t token = group.row() / blocks;
    const int64_t block = group.row() % blocks;
    const float scale = quantizer.block(group, x, x.offset(token, block), token < tokens ? x.width : 0, codes,
                                        codes.table.offset(token), block * x.width);
    if (token < tokens && group.column() == 0) scales.data.store(scales.offset(token, block), scale);
  }
};

struct WriteIndexCache {
  static constexpr const char* kName = "write_index_cache";
  static constexpr int kThreads = LaneGroup::kThreads;
  static constexpr int kSharedBytes = 0;

  LaneGroup group;
  Quantizer quantizer;
  Rows k;
  IndexCacheWriter cache;

  GPU_DEVICE void operator()() const {
    const Slots::Place place = cache.slots(group.row());
    const ByteRows& pages = cache.pages.rows;
    const float scale = quantizer.block(group, k, k.offset(group.row(), 0), place.page >= 0 ? k.width : 0,
                                        pages, pages.table.offset(place.page), place.offset * k.width);
    if (place.page >= 0 && group.column() == 0) cache.store_scale(place, scale);
  }
};

void run_quantize(const Call& call) {
  const auto args = QuantizeArgs::read(call.inputs, call.params);
  const Tensor x = in_blocks(args.x, args.block);
  const Quantize kernel{LaneGroup(args.block),
                        Quantizer(args.scaling),
                        rows_of(x),
                        ByteRows(call.outputs.at("codes")),
                        Table<float>(call.outputs.at("scales")),
                        args.tokens(),
                        args.blocks()};
  gpu::launch(kernel, kernel.group.grid(args.tokens() * args.blocks()), call.stream);
}

void run_write_index_cache(const Call& call) {
  const auto args = WriteIndexCacheArgs::read(call.inputs, call.params);
  const int64_t head_dim = args.cache.head_dim;
  const WriteIndexCache kernel{
      LaneGroup(head_dim), Quantizer(args.scaling), rows_of(args.k), {args.cache, args.mapping}};
  gpu::launch(kernel, kernel.group.grid(kernel.cache.slots.count), call.stream);
}

}  // namespace

Launcher quantize_launcher() {
  return {"quantize", R"({"supports": {"block": {"multiple_of": 8}, "alignment": 8}})", run_quantize};
}

Launcher write_index_cache_launcher() {
  return {"write_index_cache",
          R"({"supports": {"head_dim": {"multiple_of": 8}, "reserved_slot": "any", "alignment": 8}})",
          run_write_index_cache};
}

}  // namespace attncheck::optimized
