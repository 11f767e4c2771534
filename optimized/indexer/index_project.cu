// The products go to the workspace in fp32. Then a group of lanes takes each head of q, and each k, and keeps
// it in registers until it is stored or quantized.
#include "optimized/indexer/index_project.h"

#include <numbers>

#include "optimized/common/gemm.h"
#include "optimized/common/workspace.h"
#include "optimized/indexer/index_cache.h"

namespace attncheck::optimized {
namespace {

// FP8 `hidden` times its scales, as bf16. One thread for every eight numbers.
struct Dequantize {
  static constexpr const char* kName = "dequantize_hidden";
  static constexpr int kThreads = 128;
  static constexpr int kSharedBytes = 0;

  Rows codes;
  Reals scales;
  Rows out;
  int64_t tokens;
  int run;  // columns that share a scale

  GPU_DEVICE void operator()() const {
    const int64_t index = (int64_t{gpu::block_x()} * kThreads + gpu::thread_id()) * kChunk;
    const int64_t token = index / codes.width;
    const auto column = static_cast<int>(index % codes.width);
    if (token >= tokens) return;
    const auto chunk = codes.data.load<gpu::Vector<uint8_t, kChunk>>(codes.offset(token, 0) + column);
    const Fp8Decoder decode(codes.dtype);
    float values[kChunk];
    GPU_UNROLL
    for (int i = 0; i < kChunk; ++i)
      values[i] = decode(chunk.at[i]) * scales.value_or(1, token, (column + i) / run);
    out.store<kChunk>(out.offset(token, 0), column, values);
  }
};

// The gate from fp32 weights, which the matrix instruction would have to round. A group of lanes for each
// output.
struct WideGate {
  static constexpr const char* kName = "gate_f32";
  static constexpr int kThreads = LaneGroup::kThreads;
  static constexpr int kSharedBytes = 0;

  LaneGroup group;
  Rows hidden;
  Rows weights;
  Table<float> gate;
  int64_t tokens;
  int64_t heads;
  float factor;

  GPU_DEVICE void operator()() const {
    const int64_t token = group.row() / heads;
    const int64_t head = group.row() % heads;
    float sum = 0;
    for (int column = group.column(); token < tokens && column < hidden.width; column += group.width()) {
      float x[kChunk];
      float w[kChunk];
      hidden.load_chunk(hidden.offset(token, 0), column, x);
      weights.load_chunk(weights.offset(head, 0), column, w);
      GPU_UNROLL
      for (int i = 0; i < kChunk; ++i) sum += x[i] * w[i];
    }
    sum = group.reduce(sum, gpu::Sum{});
    if (token < tokens && group.column() == 0) gate.data.store(gate.offset(token, head), factor * sum);
  }
};

struct Rotary {
  int dim;
  bool interleaved;
  float log2_step = 0;  // f_i is 2^(i * log2_step) before YaRN
  float ramp_start = 0;
  float ramp_length = 1;
  float slowed;  // YaRN's factor at the end of its ramp

  explicit Rotary(const Rope& rope)
      : dim(static_cast<int>(rope.dim)),
        interleaved(rope.interleaved),
        slowed(static_cast<float>(1 / rope.yarn_factor)) {
    if (dim == 0) return;
    const double step = -2 * std::log2(rope.theta) / dim;
    log2_step = static_cast<float>(step);
    if (rope.yarn_factor == 1) return;
    // Where a pair makes one turn in the original context. 32 turns are five halvings of the period before
    // that.
    const double one_turn =
        std::log2(2 * std::numbers::pi / static_cast<double>(rope.yarn_original_len)) / step;
    const double start = std::max(0.0, std::floor(one_turn + 5 / step));
    ramp_start = static_cast<float>(start);
    ramp_length = static_cast<float>(std::max(0.001, std::min<double>(dim - 1, std::ceil(one_turn)) - start));
  }

  GPU_DEVICE float frequency(int pair) const {
    const auto i = static_cast<float>(pair);
    const float ramp = gpu::min(gpu::max((i - ramp_start) / ramp_length, 0.0F), 1.0F);
    return gpu::exp2(i * log2_step) * (slowed == 1 ? 1 : 1 - ramp + ramp * slowed);
  }

  // A number's partner is its neighbour, or sits in the lane that is dim / 2 numbers away.
  GPU_DEVICE void rotate(float* values, int column, float position) const {
    if (dim == 0) return;
    const bool upper_half = column >= dim / 2;
    const int away = column >= dim ? 0 : (upper_half ? -dim : dim) / 2 / kChunk;
    float partners[kChunk];
    GPU_UNROLL
    for (int i = 0; i < kChunk; ++i)
      partners[i] = interleaved ? values[i ^ 1] : gpu::shuffle(values[i], gpu::lane_id() + away);
    if (column >= dim) return;
    GPU_UNROLL
    for (int i = 0; i < kChunk; ++i) {
      const int pair = interleaved ? (column + i) / 2 : column + i - (upper_half ? dim / 2 : 0);
      const bool second = interleaved ? i % 2 == 1 : upper_half;
      const gpu::SinCos turn = gpu::sin_cos(position * frequency(pair));
      values[i] = values[i] * turn.cos + partners[i] * (second ? turn.sin : -turn.sin);
    }
  }
};

// Where the finished rows go. Whatever is not wanted has a width of 0, or is not `present`.
struct Stores {
  Rows q;
  Rows k;
  Quantizer quantizer;
  bool quantizes;
  ByteRows q_codes;
  Table<float> q_scales;
  Table<float> weights;
  Table<const float> gate;
  IndexCacheWriter index_cache;
  Rows plain_cache;
  Slots slots;

  Stores(const ProjectionTargets& to, int64_t head_dim)
      : quantizer(to.scaling.value_or(BlockScaling{})),
        quantizes(to.scaling.has_value()),
        q_scales(to.q_scales),
        weights(to.weights),
        gate(to.gate) {
    if (to.q) q = Rows(*to.q);
    if (to.k) k = Rows(*to.k);
    if (to.q_codes) q_codes = ByteRows(*to.q_codes);
    if (to.mapping && quantizes) {
      index_cache = {{to.cache, head_dim, to.cache.shape[1] / (head_dim + IndexCache::kScaleBytes)},
                     *to.mapping};
      slots = index_cache.slots;
    } else if (to.mapping) {
      plain_cache = Rows(to.cache);
      slots = {*to.mapping, to.cache.shape[1]};
    }
  }

  GPU_DEVICE void query(int64_t token, int64_t head, int column, const float* values, float scale) const {
    if (q.width > 0) q.store<kChunk>(q.offset(token, head), column, values);
    if (!q_codes.table.present) return;
    q_codes.store(q_codes.table.offset(token, head), column, quantizer.encode(values, scale));
    if (column > 0) return;
    if (q_scales.present) q_scales.data.store(q_scales.offset(token, head), scale);
    if (weights.present) weights.data.store(weights.offset(token, head), gate(token, head) * scale);
  }

  GPU_DEVICE void key(int64_t token, int column, const float* values, float scale) const {
    if (k.width > 0) k.store<kChunk>(k.offset(token, 0), column, values);
    const Slots::Place place = slots(token);
    if (place.page < 0) return;
    if (quantizes) {
      index_cache.store_codes(place, column, quantizer.encode(values, scale));
      if (column == 0) index_cache.store_scale(place, scale);
    } else {
      plain_cache.store<kChunk>(plain_cache.offset(place.page, place.offset), column, values);
    }
  }
};

// The first blocks take the keys, and the others the heads of q, so a whole warp either normalizes or does
// not.
struct FinishRows {
  static constexpr const char* kName = "finish_index_rows";
  static constexpr int kThreads = LaneGroup::kThreads;
  static constexpr int kSharedBytes = 0;

  LaneGroup group;
  Rows products;  // fp32 [T,H+1,d]; the last is the key
  Indices positions;
  Reals norm_weight;
  Reals norm_bias;
  Rotary rotary;
  float hadamard_factor;  // 0 if there is no transform
  Stores stores;
  int64_t tokens;
  int64_t heads;
  int64_t key_rows;  // T, rounded up to whole blocks

  GPU_DEVICE void operator()() const {
    const bool is_key = group.row() < key_rows;
    const int64_t token = is_key ? group.row() : (group.row() - key_rows) / heads;
    const int64_t head = is_key ? heads : (group.row() - key_rows) % heads;
    const int column = group.column();
    const bool active = token < tokens && column < products.width;
    float values[kChunk] = {};
    if (active) products.load_chunk(products.offset(token, head), column, values);
    if (is_key) normalize(values, active);
    rotary.rotate(values, column, active ? static_cast<float>(positions(token)) : 0);
    if (hadamard_factor > 0) group.hadamard(values);
    GPU_UNROLL
    for (float& value : values) {
      const uint32_t rounded = gpu::pack<gpu::BF16>(hadamard_factor > 0 ? value * hadamard_factor : value, 0);
      value = widen(static_cast<uint16_t>(rounded), DType::bf16);
    }
    const float scale =
        stores.quantizes ? stores.quantizer.scale(group.reduce(chunk_amax(values), gpu::Max{})) : 1;
    if (active && is_key) stores.key(token, column, values, scale);
    if (active && !is_key) stores.query(token, head, column, values, scale);
  }

  // Lanes that are not active hold zeros, and keep them.
  GPU_DEVICE void normalize(float* values, bool active) const {
    const auto width = static_cast<float>(products.width);
    float sum = 0;
    GPU_UNROLL
    for (int i = 0; i < kChunk; ++i) sum += values[i];
    const float mean = group.reduce(sum, gpu::Sum{}) / width;
    float squares = 0;
    GPU_UNROLL
    for (int i = 0; i < kChunk; ++i) squares += active ? (values[i] - mean) * (values[i] - mean) : 0;
    const float variance = group.reduce(squares, gpu::Sum{}) / width;
    if (!active) return;
    const float inverse = 1 / ::sqrtf(variance + static_cast<float>(IndexProjectArgs::kNormEpsilon));
    GPU_UNROLL
    for (int i = 0; i < kChunk; ++i) {
      const int column = group.column() + i;
      values[i] =
          (values[i] - mean) * inverse * norm_weight.value_or(1, column) + norm_bias.value_or(0, column);
    }
  }
};

struct Scratch {
  Tensor products;  // fp32 [T,(H+1)*d]
  Tensor hidden;    // bf16 [T,E]; the input itself unless that is FP8

  Scratch(const IndexProjectArgs& args, Workspace& workspace)
      : products(workspace.take("the products", DType::f32,
                                {args.tokens(), (args.heads() + 1) * args.head_dim()})),
        hidden(is_fp8(args.hidden.dtype)
                   ? workspace.take("the dequantized hidden", DType::bf16, args.hidden.shape)
                   : args.hidden) {}
};

void launch_dequantize(const IndexProjectArgs& args, const Tensor& wide, void* stream) {
  const int64_t groups = args.hidden_scale ? args.hidden_scale->shape[1] : 1;
  const Dequantize kernel{Rows(args.hidden), Reals(args.hidden_scale), Rows(wide), args.tokens(),
                          static_cast<int>(args.hidden_dim() / groups)};
  gpu::launch(kernel, {ceil_div(wide.numel() / kChunk, Dequantize::kThreads)}, stream);
}

float inverse_root(int64_t n) { return static_cast<float>(1 / std::sqrt(static_cast<double>(n))); }

void launch_gate(const IndexProjectArgs& args, const Tensor& hidden, const Tensor& gate, void* stream) {
  const float factor = inverse_root(args.heads() * args.head_dim());
  if (args.w_gate.dtype == DType::bf16) {
    launch_gemm<gpu::BF16>(hidden, args.w_gate, gate, factor, stream);
    return;
  }
  const WideGate kernel{LaneGroup(args.hidden_dim()),
                        Rows(hidden),
                        Rows(args.w_gate),
                        Table<float>(gate),
                        args.tokens(),
                        args.heads(),
                        factor};
  gpu::launch(kernel, kernel.group.grid(args.tokens() * args.heads()), stream);
}

void run_index_project(const Call& call) {
  launch_projection(IndexProjectArgs::read(call.inputs, call.params),
                    {.gate = call.outputs.at("gate"), .q = call.outputs.at("q"), .k = call.outputs.at("k")},
                    call);
}

int64_t index_project_workspace_bytes(const Call& call) {
  return projection_workspace_bytes(IndexProjectArgs::read(call.inputs, call.params));
}

}  // namespace

int64_t projection_workspace_bytes(const IndexProjectArgs& args) {
  Workspace counted;
  const Scratch scratch(args, counted);
  return counted.bytes();
}

void launch_projection(const IndexProjectArgs& args, const ProjectionTargets& targets, const Call& call) {
  const int64_t d = args.head_dim();
  if (args.wq.dtype != DType::bf16) throw gpu::Unsupported("the projections must be bf16");
  if ((d | args.hidden_dim() | args.latent_dim()) % kChunk != 0 || d > LaneGroup::kMostLanes * kChunk ||
      args.rope.dim % (2 * kChunk) != 0)
    throw gpu::Unsupported("d, E and Q must be multiples of 8, d at most 256, and rope_dim a multiple of 16");
  if (args.tokens() == 0) return;

  const int64_t q_width = args.heads() * d;
  Workspace workspace(call);
  const auto [products, hidden] = Scratch(args, workspace);
  if (is_fp8(args.hidden.dtype)) launch_dequantize(args, hidden, call.stream);
  launch_gemm<gpu::BF16>(args.q_latent, args.wq, products.slice(1, 0, q_width), 1, call.stream);
  launch_gemm<gpu::BF16>(hidden, args.wk, products.slice(1, q_width, q_width + d), 1, call.stream);
  launch_gate(args, hidden, targets.gate, call.stream);

  const LaneGroup group(d);
  const Tensor by_head = in_blocks(products, d);
  const std::optional<Tensor> norm[] = {args.k_norm_weight, args.k_norm_bias};  // views point to their names
  const FinishRows kernel{group,
                          Rows(by_head),
                          Indices(args.positions),
                          Reals(norm[0]),
                          Reals(norm[1]),
                          Rotary(args.rope),
                          args.hadamard ? inverse_root(d) : 0,
                          Stores(targets, d),
                          args.tokens(),
                          args.heads(),
                          round_up(args.tokens(), FinishRows::kThreads / group.lanes)};
  gpu::launch(kernel, group.grid(kernel.key_rows + args.tokens() * args.heads()), call.stream);
}

Launcher index_project_launcher() {
  return {"index_project", R"({"supports": {
    "dtype": "bf16", "head_dim": {"multiple_of": 8, "max": 256}, "rope_dim": {"multiple_of": 16},
    "hidden_dim": {"multiple_of": 8}, "latent_dim": {"multiple_of": 8}, "alignment": 8
  }, "arithmetic": {"activations": "f32"}})",
          run_index_project, index_project_workspace_bytes};
}

}  // namespace attncheck::optimized
