#include "core/indexer/index_logits.h"

#include "faults/models/kernels.h"
#include "faults/models/numbers.h"

namespace attncheck::faults {
namespace {

// Where a byte of shared memory lies when 16-byte chunks are swizzled over `width` bytes.
int64_t swizzled(int64_t offset, int64_t width) { return offset ^ (offset >> 7 & (width / 16 - 1)) << 4; }

// FP8 keys pass through shared memory, where they are written with the swizzle of their own size.
void read_with_128_byte_swizzle(std::span<float> keys, int64_t head_dim) {
  Floats shared(round_up(std::ssize(keys), 1024));
  for (int64_t i = 0; i < std::ssize(keys); ++i) shared[swizzled(i, head_dim)] = keys[i];
  for (int64_t i = 0; i < std::ssize(keys); ++i) keys[i] = shared[swizzled(i, 128)];
}

struct ScaledKeys {
  Matrix codes{0, 0};
  Floats scales;
};

ScaledKeys load(const Call& call, const IndexLogitsArgs& args, int64_t request) {
  const int64_t count = args.paged ? args.paged->paging.keys(request) : args.columns();
  const int64_t d = args.head_dim();
  ScaledKeys keys{Matrix(count, d), Floats(count)};
  for (int64_t j = 0; j < count; ++j) {
    const Slot slot = args.locate(request, j);
    load_row(args.keys.codes, args.keys.codes.at(slot.page, slot.offset), keys.codes[j]);
    keys.scales[j] = args.keys.scale(slot);
  }
  if (call.has(Fault::wrong_swizzle) && is_fp8(args.q.dtype) && (d == 32 || d == 64))
    read_with_128_byte_swizzle(keys.codes.all(), d);
  return keys;
}

}  // namespace

void index_logits(const Call& call) {
  const auto args = IndexLogitsArgs::read(call.inputs, call.params);
  const Tensor& logits = call.outputs.at("logits");
  const Rounder product = Rounder::of(call.options, "partials", call.options.partials, args.q.dtype);
  const std::vector<KeyWindow> windows = args.windows();
  ScaledKeys keys;
  int64_t loaded = -1;
  Matrix q(args.heads(), args.head_dim());
  Floats weights(args.heads());
  for (int64_t t = 0; t < args.tokens(); ++t) {
    const KeyWindow& window = windows[t];
    if (window.begin == window.end) continue;
    if (std::exchange(loaded, window.request) != window.request) keys = load(call, args, window.request);
    for (int64_t h = 0; h < args.heads(); ++h) load_row(args.q, args.q.at(t, h), q[h]);
    load_row(args.weights, args.weights.at(t), weights);
    for (int64_t j = window.begin; j < window.end; ++j) {
      float sum = 0;
      for (int64_t n = 0; n < args.heads(); ++n) {
        const int64_t h = call.options.backwards ? args.heads() - 1 - n : n;
        sum += weights[h] * product(std::max(dot(q[h], keys.codes[j]), 0.0F));
      }
      const bool lost =
          call.has(Fault::stores_lost_past_2_gib) && args.paged && logits.at(t, j) - logits.data > INT32_MAX;
      if (!lost) logits.write(logits.at(t, j), sum * keys.scales[j]);
    }
  }
}

}  // namespace attncheck::faults
