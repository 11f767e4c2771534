// The fast Walsh-Hadamard transform in fp32. Rows of up to 256 numbers never leave the registers. A wider row
// has a block to itself: it is transformed in pieces of 256, and the remaining butterflies go through shared
// memory.
#include "core/indexer/hadamard.h"

#include "optimized/common/call.h"
#include "optimized/common/lane_group.h"
#include "optimized/gpu/launch.h"

namespace attncheck::optimized {
namespace {

constexpr int kWidest = 8192;

struct Hadamard {
  static constexpr const char* kName = "hadamard";
  static constexpr int kThreads = LaneGroup::kThreads;
  static constexpr int kSharedBytes = 0;

  LaneGroup group;
  Rows x;
  Rows y;
  int64_t tokens;
  float factor;

  // The transform of the group's part of a row, or zeros if there is no such part.
  GPU_DEVICE void transform(int64_t token, int column, float* values) const {
    GPU_UNROLL
    for (int i = 0; i < kChunk; ++i) values[i] = 0;
    if (token < tokens && column < x.width) x.load_chunk(x.offset(token, 0), column, values);
    GPU_UNROLL
    for (int i = 0; i < kChunk; ++i)
      values[i] *= factor;  // first, or the sums could overflow where y does not
    group.hadamard(values);
  }

  GPU_DEVICE void operator()() const {
    float values[kChunk];
    transform(group.row(), group.column(), values);
    if (group.row() < tokens) y.store<kChunk>(y.offset(group.row(), 0), group.column(), values);
  }
};

struct WideHadamard {
  static constexpr const char* kName = "wide_hadamard";
  static constexpr int kThreads = LaneGroup::kThreads;
  static constexpr int kSharedBytes = kWidest * sizeof(float);
  using Four = gpu::Vector<float, 4>;

  Hadamard pieces;

  GPU_DEVICE void operator()() const {
    const gpu::Shared<Four> row = gpu::shared_memory<Four>();
    const int width = pieces.x.width;
    for (int first = 0; first < width; first += kThreads * kChunk) {
      const int column = first + gpu::thread_id() * kChunk;
      float v[kChunk];
      pieces.transform(gpu::block_x(), column, v);
      row.store(column / 4, Four{{v[0], v[1], v[2], v[3]}});
      row.store(column / 4 + 1, Four{{v[4], v[5], v[6], v[7]}});
    }
    for (int half = pieces.group.width() / 4; half < width / 4; half *= 2) {
      gpu::barrier();
      for (int pair = gpu::thread_id(); pair < width / 8; pair += kThreads)
        butterfly(row + (pair / half * half + pair), half);
    }
    gpu::barrier();
    for (int column = gpu::thread_id() * kChunk; column < width; column += kThreads * kChunk) {
      const Four a = row.load(column / 4);
      const Four b = row.load(column / 4 + 1);
      const float v[kChunk] = {a.at[0], a.at[1], a.at[2], a.at[3], b.at[0], b.at[1], b.at[2], b.at[3]};
      pieces.y.store<kChunk>(pieces.y.offset(gpu::block_x(), 0), column, v);
    }
  }

  static GPU_DEVICE void butterfly(gpu::Shared<Four> lower, int half) {
    const Four a = lower.load(0);
    const Four b = lower.load(half);
    Four sum;
    Four difference;
    GPU_UNROLL
    for (int i = 0; i < 4; ++i) {
      sum.at[i] = a.at[i] + b.at[i];
      difference.at[i] = a.at[i] - b.at[i];
    }
    lower.store(0, sum);
    lower.store(half, difference);
  }
};

void run_hadamard(const Call& call) {
  const auto args = HadamardArgs::read(call.inputs, call.params);
  if (args.width() > kWidest) throw gpu::Unsupported("the width of x must be at most 8192");
  const Hadamard kernel{LaneGroup(args.width()), rows_of(args.x), rows_of(call.outputs.at("y")),
                        args.tokens(), static_cast<float>(1 / std::sqrt(static_cast<double>(args.width())))};
  if (args.width() <= LaneGroup::kMostLanes * kChunk) {
    gpu::launch(kernel, kernel.group.grid(args.tokens()), call.stream);
  } else {
    gpu::launch(WideHadamard{kernel}, {args.tokens()}, call.stream);
  }
}

}  // namespace

Launcher hadamard_launcher() {
  return {"hadamard", R"({"supports": {"width": {"min": 8, "max": 8192}, "alignment": 8}})", run_hadamard};
}

}  // namespace attncheck::optimized
