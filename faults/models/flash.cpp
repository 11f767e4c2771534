#include "faults/models/flash.h"

#include <algorithm>

namespace attncheck::faults {
namespace {

constexpr float kLag = 8 / kLog2e;  // a lagging maximum lets weights grow to 2^8

// Products that wait for a matrix instruction. It cuts them and the sum toward zero, `bits` below the largest
// of them, adds them up, and cuts the result.
class ProductBlock {
 public:
  void add(float weight, std::span<const float> values) { products_.emplace_back(weight, values.data()); }

  void add_to(std::span<float> sums, int bits) {
    const auto cut = [bits](double x, double largest) {
      if (largest == 0 || !std::isfinite(largest)) return x;
      const double unit = std::ldexp(1.0, std::ilogb(largest) + 1 - bits);
      return std::trunc(x / unit) * unit;
    };
    for (size_t c = 0; c < sums.size() && !products_.empty(); ++c) {
      float largest = std::abs(sums[c]);
      for (const auto& [weight, values] : products_)
        largest = std::max(largest, std::abs(weight * values[c]));
      double sum = cut(sums[c], largest);
      for (const auto& [weight, values] : products_) sum += cut(weight * values[c], largest);
      sums[c] = static_cast<float>(cut(sum, std::abs(sum)));
    }
    products_.clear();
  }

 private:
  std::vector<std::pair<float, const float*>> products_;
};

float dot_in_blocks(std::span<const float> query, std::span<const float> key, const ModelOptions& options) {
  ProductBlock block;
  float sum = 0;
  for (int64_t d = 0; d < std::ssize(query); ++d) {
    if (d % options.accumulator_block == 0) block.add_to({&sum, 1}, options.accumulator_bits);
    block.add(query[d], key.subspan(d));
  }
  block.add_to({&sum, 1}, options.accumulator_bits);
  return sum;
}

}  // namespace

Flash::Flash(const Call& call, DType input)
    : tile(call.options.tile),
      call_(call),
      options_(call.options),
      input_(input),
      query_(Rounder::of(options_, "query", options_.query, input, true)),
      kv_(Rounder::of(options_, "kv", options_.kv, input, true)),
      flush_(Rounder::of(options_, "", options_.flushes_subnormals ? "auto" : "none", input, true)),
      logits_(Rounder::of(options_, "logits", options_.logits, input)),
      weights_(Rounder::of(options_, "weights", options_.weights, input, true)),
      sums_(Rounder::of(options_, "sums", options_.sums, input)),
      partials_(Rounder::of(options_, "partials", options_.partials, input)),
      out_(Rounder::of(options_, "out", contains(options_.truncated, "out") ? "input" : "none",
                       call.outputs.at("out").dtype)) {}

void Flash::prepare(Keys& keys) const {
  for (const auto& [matrix, scale] : {std::pair{&keys.k, &keys.k_scale}, {&keys.v, &keys.v_scale}}) {
    if (kv_.rounds()) multiply(matrix->all(), std::exchange(*scale, 1.0F));
    (kv_.rounds() ? kv_ : flush_).apply(matrix->all());
  }
}

float Flash::prepare(std::span<float> query, float scale) const {
  if (call_.has(Fault::scale_one_percent_off)) scale *= 1.01F;
  if (query_.rounds()) multiply(query, std::exchange(scale, 1.0F));
  (query_.rounds() ? query_ : flush_).apply(query);
  return scale;
}

// With 16-bit inputs, tanh has the 11 bits of the hardware's approximation.
float Flash::capped(float logit) const {
  if (softcap == 0 || call_.has(Fault::softcap_ignored)) return logit;
  const float x = logit / softcap;
  if (call_.has(Fault::tanh_from_exponentials))
    return softcap * (std::exp(x) - std::exp(-x)) / (std::exp(x) + std::exp(-x));
  static const Rounder approximate(Format{8, 11, 127, Specials::ieee}, false);
  return softcap * (weights_.rounds() && input_ != DType::f32 ? approximate(std::tanh(x)) : std::tanh(x));
}

State Flash::attend(std::span<const float> query, float scale, const Keys& keys, int64_t begin,
                    int64_t end) const {
  scale *= keys.k_scale;
  State state{Floats(keys.v.stride())};
  Floats& sums = state.out;
  const bool in_blocks = options_.accumulator_block > 1;
  ProductBlock block;
  const bool in_stages =
      options_.accumulator_bits < 24 && !in_blocks && !call_.has(Fault::unemptied_accumulator);
  Floats stage(in_stages ? sums.size() : 0);
  Floats logits(std::min(tile, end - begin));
  float top = call_.has(Fault::finite_first_maximum) ? -5e4F * scale : kNothing;
  float total = 0;
  const int64_t tiles = ceil_div(end - begin, tile);
  for (int64_t n = 0; n < tiles; ++n) {
    const int64_t first = begin + (options_.backwards ? tiles - 1 - n : n) * tile;
    const int64_t count = std::min(tile, end - first);
    float highest = kNothing;
    bool any = false;
    for (int64_t i = 0; i < count; ++i) {
      logits[i] = keys.bias[first + i];
      if (logits[i] == kNothing) continue;
      const float product =
          in_blocks ? dot_in_blocks(query, keys.k[first + i], options_) : dot(query, keys.k[first + i]);
      const float logit =
          logits_(product * (keys.k_scales.empty() ? scale : scale * keys.k_scales[first + i]));
      logits[i] =
          call_.has(Fault::bias_before_softcap) ? capped(logit + logits[i]) : capped(logit) + logits[i];
      highest = std::max(highest, logits[i]);
      any = true;
    }
    if (!any) {
      if (top == kNothing && windowed && call_.has(Fault::maximum_stuck_at_zero)) top = 0;
      if (top == kNothing && masked && call_.has(Fault::masked_first_tile)) total = std::exp(top - highest);
      continue;
    }
    if (highest > top + (options_.lagging_maximum ? kLag : 0)) {
      const float shrink = std::exp(top - highest);
      top = highest;
      total *= shrink;
      multiply(sums, shrink);
      sums_.apply(sums);
    }
    for (int64_t i = 0; i < count; ++i) {
      if (in_blocks && i % options_.accumulator_block == 0) block.add_to(sums, options_.accumulator_bits);
      if (logits[i] == kNothing && !keys.unguarded[first + i]) continue;
      const bool is_exact = call_.has(Fault::exp_by_tile) && first + tile > keys.unmasked;
      const float weight = is_exact ? std::exp(logits[i] - top) : exp_below(options_, logits[i], top);
      const float scaled = keys.v_scales.empty() ? weight : weight * keys.v_scales[first + i];
      const float rounded = weights_(scaled * options_.weight_scale) / options_.weight_scale;
      total += options_.sums_rounded_weights ? rounded : weight;
      if (in_blocks) {
        block.add(rounded, keys.v[first + i]);
      } else {
        add_times(in_stages ? stage : sums, rounded, keys.v[first + i], options_.accumulator_bits);
      }
    }
    block.add_to(sums, options_.accumulator_bits);
    for (size_t c = 0; c < stage.size(); ++c) sums[c] += std::exchange(stage[c], 0.0F);
    sums_.apply(sums);
  }
  if (total == 0 && !call_.has(Fault::masked_split_multiplied)) return {Floats(sums.size())};
  multiply(sums, keys.v_scale / total);
  state.lse = top + std::log(total);
  return state;
}

State Flash::merge_at_once(std::span<const State> states, const Rounder& weights) const {
  State merged{Floats(states[0].out.size())};
  float top = kNothing;
  for (const State& state : states) top = std::isnan(state.lse) ? state.lse : std::max(top, state.lse);
  if (top == kNothing && !call_.has(Fault::empty_merge)) return merged;
  if (call_.has(Fault::unshifted_merge)) top = 0;
  const float unit = call_.has(Fault::merges_base_2) ? kLog2e : 1;
  float total = 0;
  for (const State& state : states) {
    if (state.lse == kNothing && top > kNothing && !call_.has(Fault::masked_split_multiplied)) continue;
    const float weight = exp_below(options_, state.lse * unit, top * unit);
    total += weight;
    add_times(merged.out, weights(weight), state.out);
  }
  multiply(merged.out, 1 / total);
  merged.lse = top + std::log(total) / unit;
  return merged;
}

State Flash::merge(std::vector<State> states, const Rounder& weights) const {
  if (options_.backwards) std::ranges::reverse(states);
  if (!options_.merges_in_pairs) return merge_at_once(states, weights);
  for (size_t i = 1; i + 1 < states.size(); ++i) {
    states[i] = merge_at_once(std::span(states).subspan(i - 1, 2), weights);
    partials_.apply(states[i].out);
  }
  return merge_at_once(std::span(states).last(std::min<size_t>(states.size(), 2)), weights);
}

State Flash::reduce(std::vector<State> splits) const {
  if (splits.size() == 1) return std::move(splits[0]);
  for (State& split : splits) partials_.apply(split.out);
  return merge(std::move(splits), {});
}

void Flash::scale_for_fp8(Floats& row, DType dtype) const {
  const Tensor* scale = call_.input("out_scale");
  const Rounder unsaturated(format_of(dtype), false);
  for (float& value : row) {
    if (scale != nullptr) value = call_.divide(value, static_cast<float>(scale->real()));
    if (call_.has(Fault::unsaturated_output) && std::abs(unsaturated(value)) > largest(format_of(dtype)))
      value = NAN;
  }
}

void Flash::finish(State state, float sink, const Tensor& out, int64_t token, int64_t head) const {
  if (state.lse == kNothing) std::ranges::fill(state.out, 0.0F);
  const float keys_lse = state.lse;
  if (!call_.has(Fault::sink_ignored)) add_sink(state, sink);
  if (is_fp8(out.dtype)) scale_for_fp8(state.out, out.dtype);
  out_.apply(state.out);
  store_row(out, out.at(token, head), state.out);
  const auto lses = call_.outputs.find("lse");
  if (lses == call_.outputs.end()) return;
  float lse = (options_.sink_in_lse ? state.lse : keys_lse) * (options_.lse_in_base_2 ? kLog2e : 1);
  if (lse == kNothing) lse = call_.has(Fault::empty_lse_positive) ? INFINITY : options_.empty_lse;
  lses->second.write(options_.lse_heads_first ? lses->second.at(head, token) : lses->second.at(token, head),
                     lse);
}

std::vector<int64_t> even_cuts(int64_t keys, int64_t splits, int64_t tile) {
  const int64_t length = round_up(ceil_div(keys, splits), tile);
  std::vector<int64_t> cuts{0};
  do {
    cuts.push_back(std::min(cuts.back() + length, keys));
  } while (cuts.back() < keys);
  return cuts;
}

void add_sink(State& state, float sink) {
  if (sink == kNothing) return;
  const float top = std::max(state.lse, sink);
  const float kept = std::exp(state.lse - top);
  const float total = kept + std::exp(sink - top);
  multiply(state.out, kept / total);
  state.lse = top + std::log(total);
}

}  // namespace attncheck::faults
