// A block takes one new token, and stores its row of the state. If the token closes a group, teams of threads
// share the group's tokens, eight channels to a thread, and each keeps a running softmax. The first team
// merges those, and the entry stays in its registers through the norm, the rotation, the transform and the
// store.
//
// New tokens are read from x and the scores, and only older ones from the state. So no block reads what
// another writes, and one launch is enough.
#include "core/cache/compress_kv.h"

#include "optimized/cache/entry_writer.h"
#include "optimized/common/call.h"
#include "optimized/common/divisor.h"
#include "optimized/gpu/block.h"
#include "optimized/gpu/launch.h"
#include "optimized/indexer/topk.h"

namespace attncheck::optimized {
namespace {

constexpr int kWidestEntry = 512;

struct NewToken {
  int row;
  int request;
  int position;
  int cached;  // the request's older tokens
};

// The softmax of each of a thread's channels, over some tokens.
struct RunningPool {
  float top[kChunk];
  float weight[kChunk];
  float sum[kChunk];

  GPU_DEVICE void start(int i, float score, float x) {
    top[i] = score;
    weight[i] = 1;
    sum[i] = x;
  }

  // The difference comes before log2(e), so that large scores lose nothing.
  GPU_DEVICE void add(int i, float other_top, float other_weight, float other_sum) {
    constexpr float kToBase2 = 1.44269504F;
    const float factor = gpu::exp2(-::fabsf(other_top - top[i]) * kToBase2);
    const bool rises = other_top > top[i];
    weight[i] = rises ? weight[i] * factor + other_weight : other_weight * factor + weight[i];
    sum[i] = rises ? sum[i] * factor + other_sum : other_sum * factor + sum[i];
    top[i] = rises ? other_top : top[i];
  }
};

struct CompressKv {
  static constexpr const char* kName = "compress_kv";
  static constexpr int kThreads = LaneGroup::kThreads;
  static constexpr int kPoolFloats = 3 * kChunk * kThreads;
  static constexpr int kSharedBytes = kPoolFloats * sizeof(float) + gpu::kBlockScratchBytes<kThreads>;

  Rows x;
  Rows scores;  // a width of 0 stands for an absent tensor
  Rows bias;
  Rows state;
  Rows out;
  Reals norm_weight;
  Reals cos_sin;
  Indices cu_seqlens_q;
  Indices block_table;
  Indices seq_lens;
  EntryWriter cache;
  LaneGroup group;  // of the transform
  Divisor ratio;
  Divisor page_size;
  int requests;
  int head_dim;
  int rope_dim;
  int team_bits;  // a team has 2^team_bits threads
  float eps;
  float hadamard_factor;  // 0 without the transform

  GPU_DEVICE int team() const { return gpu::thread_id() >> team_bits; }
  GPU_DEVICE int teams() const { return kThreads >> team_bits; }
  GPU_DEVICE int column() const { return (gpu::thread_id() - (team() << team_bits)) * kChunk; }
  GPU_DEVICE bool holds_entry() const { return gpu::thread_id() * kChunk < head_dim; }
  static GPU_DEVICE gpu::Shared<float> shared(int field, int i) {
    return gpu::shared_memory<float>() + (field * kChunk + i) * kThreads;
  }
  static GPU_DEVICE gpu::Shared<float> scratch() { return gpu::shared_memory<float>() + kPoolFloats; }

  GPU_DEVICE void operator()() const {
    const int row = gpu::block_x();
    const int request = find_request(cu_seqlens_q, requests, row);
    if (request == requests) return;
    const int first = cu_seqlens_q(request);
    const int cached = seq_lens(request) - (cu_seqlens_q(request + 1) - first);
    const NewToken token{row, request, cached + row - first, cached};
    store_state(token);
    if (ratio.remainder(token.position + 1) != 0) return;

    float y[kChunk] = {};  // zeros in the threads that hold no part of the entry
    pool(token, y);
    if (norm_weight.table.present) normalize(y);
    if (rope_dim > 0 && holds_entry()) rotate(token.position + 1 - ratio.value(), y);
    if (hadamard_factor != 0) transform(y);
    if (out.width > 0 && holds_entry()) out.store<kChunk>(out.offset(row, 0), column(), y);
    cache.store<kThreads>(row, y, scratch());
  }

  GPU_DEVICE int64_t state_row(int request, int position) const {
    return state.offset(block_table(request, page_size.quotient(position)), page_size.remainder(position));
  }

  GPU_DEVICE void load_new(int row, int position, int channel, float* values, float* biased) const {
    x.load_chunk(x.offset(row, 0), channel, values);
    GPU_UNROLL
    for (int i = 0; i < kChunk; ++i) biased[i] = 0;
    if (scores.width > 0) scores.load_chunk(scores.offset(row, 0), channel, biased);
    if (bias.width == 0) return;
    float added[kChunk];
    bias.load_chunk(bias.offset(ratio.remainder(position), 0), channel, added);
    GPU_UNROLL
    for (int i = 0; i < kChunk; ++i) biased[i] += added[i];
  }

  GPU_DEVICE void store_state(const NewToken& token) const {
    const int channel = gpu::thread_id() * kChunk;
    if (channel >= x.width) return;
    float values[kChunk];
    float biased[kChunk];
    load_new(token.row, token.position, channel, values, biased);
    const int64_t to = state_row(token.request, token.position);
    state.store<kChunk>(to, channel, values);
    state.store<kChunk>(to, x.width + channel, biased);
  }

  // The token `back` places before the closing one. With overlap, its own group gives the second half.
  GPU_DEVICE void load_pooled(const NewToken& closing, int back, float* values, float* biased) const {
    const int channel = column() + (back < ratio.value() ? x.width - head_dim : 0);
    const int position = closing.position - back;
    if (position >= closing.cached) {
      load_new(closing.row - back, position, channel, values, biased);
      return;
    }
    const int64_t from = state_row(closing.request, position);
    state.load_chunk(from, channel, values);
    state.load_chunk(from, x.width + channel, biased);
  }

  GPU_DEVICE void pool(const NewToken& closing, float* y) const {
    const int count = gpu::min(x.width > head_dim ? 2 * ratio.value() : ratio.value(), closing.position + 1);
    RunningPool mine{};
    if (column() < head_dim && team() < count) {
      float values[kChunk];
      float biased[kChunk];
      load_pooled(closing, team(), values, biased);
      GPU_UNROLL
      for (int i = 0; i < kChunk; ++i) mine.start(i, biased[i], values[i]);
      for (int back = team() + teams(); back < count; back += teams()) {
        load_pooled(closing, back, values, biased);
        GPU_UNROLL
        for (int i = 0; i < kChunk; ++i) mine.add(i, biased[i], 1, values[i]);
      }
      if (team() > 0) publish(mine);
    }
    gpu::barrier();
    if (!holds_entry()) return;
    for (int other = 1; other < gpu::min(teams(), count); ++other) {
      const int thread = gpu::thread_id() + (other << team_bits);
      GPU_UNROLL
      for (int i = 0; i < kChunk; ++i)
        mine.add(i, shared(0, i).load(thread), shared(1, i).load(thread), shared(2, i).load(thread));
    }
    GPU_UNROLL
    for (int i = 0; i < kChunk; ++i) y[i] = gpu::divide(mine.sum[i], mine.weight[i]);
  }

  static GPU_DEVICE void publish(const RunningPool& mine) {
    GPU_UNROLL
    for (int i = 0; i < kChunk; ++i) {
      shared(0, i).store(gpu::thread_id(), mine.top[i]);
      shared(1, i).store(gpu::thread_id(), mine.weight[i]);
      shared(2, i).store(gpu::thread_id(), mine.sum[i]);
    }
  }

  GPU_DEVICE void normalize(float* y) const {
    float squares = 0;
    GPU_UNROLL
    for (int i = 0; i < kChunk; ++i) squares += y[i] * y[i];
    squares = gpu::reduce_block<kThreads>(squares, gpu::Sum{}, scratch());
    if (!holds_entry()) return;
    const float factor = gpu::divide(1, ::sqrtf(gpu::divide(squares, static_cast<float>(head_dim)) + eps));
    GPU_UNROLL
    for (int i = 0; i < kChunk; ++i) y[i] = y[i] * factor * norm_weight.value_or(1, column() + i);
  }

  GPU_DEVICE void rotate(int position, float* y) const {
    GPU_UNROLL
    for (int i = 0; i < kChunk; i += 2) {
      const int turned = column() + i - (head_dim - rope_dim);
      if (turned < 0) continue;
      const float cos = cos_sin.value_or(1, position, turned / 2);
      const float sin = cos_sin.value_or(0, position, (rope_dim + turned) / 2);
      const float a = y[i];
      y[i] = a * cos - y[i + 1] * sin;
      y[i + 1] = y[i + 1] * cos + a * sin;
    }
  }

  // Lanes exchange up to 256 numbers. The last butterflies of 512 go through the first team's part of the
  // shared memory, which the pooling leaves unused.
  GPU_DEVICE void transform(float* y) const {
    GPU_UNROLL
    for (int i = 0; i < kChunk; ++i) y[i] *= hadamard_factor;
    if (gpu::warp_id() * gpu::kLanes * kChunk < head_dim) group.hadamard(y);
    if (head_dim <= group.width()) return;
    GPU_UNROLL
    for (int i = 0; i < kChunk; ++i) {
      if (holds_entry()) shared(0, i).store(gpu::thread_id(), y[i]);
    }
    gpu::barrier();
    if (!holds_entry()) return;
    const bool upper = gpu::thread_id() >= group.lanes;
    GPU_UNROLL
    for (int i = 0; i < kChunk; ++i)
      y[i] = shared(0, i).load(gpu::thread_id() ^ group.lanes) + (upper ? -y[i] : y[i]);
  }
};

static_assert(2 * kWidestEntry <= CompressKv::kThreads * kChunk);

void run_compress_kv(const Call& call) {
  const auto args = CompressKvArgs::read(call.inputs, call.params);
  const int64_t d = args.head_dim();
  if (d > kWidestEntry || d % kChunk != 0)
    throw gpu::Unsupported("compress_kv takes entries of up to 512 numbers, in multiples of 8");
  const auto rows_if = [](const std::optional<Tensor>& tensor) { return tensor ? Rows(*tensor) : Rows(); };
  const auto out = call.outputs.find("out");
  const CompressKv kernel{Rows(args.x),
                          rows_if(args.scores),
                          rows_if(args.score_bias),
                          Rows(args.state_cache),
                          out == call.outputs.end() ? Rows() : Rows(out->second),
                          Reals(args.norm_weight),
                          Reals(args.cos_sin),
                          Indices(args.cu_seqlens_q),
                          Indices(args.paging.table),
                          Indices(args.paging.lengths),
                          args.cache ? EntryWriter(*args.cache, args.mapping) : EntryWriter(),
                          LaneGroup(d),
                          Divisor(args.ratio),
                          Divisor(args.paging.page_size),
                          static_cast<int>(args.paging.batch),
                          static_cast<int>(d),
                          static_cast<int>(args.rope_dim()),
                          static_cast<int>(std::bit_width(static_cast<uint64_t>(d / kChunk - 1))),
                          static_cast<float>(args.eps),
                          args.hadamard ? static_cast<float>(1 / std::sqrt(static_cast<double>(d))) : 0};
  gpu::launch(kernel, {args.tokens()}, call.stream);
}

}  // namespace

Launcher compress_kv_launcher() {
  return {"compress_kv", R"({
    "supports": {"head_dim": {"max": 512, "multiple_of": 8}, "reserved_slot": "any", "alignment": 8},
    "arithmetic": {"activations": "f32"}
  })",
          run_compress_kv};
}

}  // namespace attncheck::optimized
