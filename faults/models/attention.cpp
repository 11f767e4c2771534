// attention, cascade_attention and merge_states.
#include <map>

#include "core/attention/cascade_attention.h"
#include "core/attention/merge_states.h"
#include "faults/models/batch.h"

namespace attncheck::faults {
namespace {

// The scale of the first call with these shapes.
double cached_scale(const Call& call, double scale) {
  static std::map<std::vector<Shape>, double> graphs;
  std::vector<Shape> shapes;
  for (const auto& input : call.inputs) shapes.push_back(input.second.shape);
  return graphs.emplace(shapes, scale).first->second;
}

// Threads take 16 bytes of the output each, in blocks of 128. Returns the first channel of a row that lies in
// a later block than the row's start.
int64_t channels_in_first_block(const Tensor& out, int64_t row) {
  constexpr int64_t kThreads = 128;
  const int64_t channels = 16 / size_of(out.dtype);
  const int64_t first_thread = row * ceil_div(out.shape[2], channels);
  return std::min(out.shape[2], (kThreads - first_thread % kThreads) * channels);
}

}  // namespace

void attention(const Call& call) {
  Batch batch{AttentionArgs::read(call.inputs, call.params)};
  if (call.has(Fault::cached_scale)) batch.args.scale = cached_scale(call, batch.args.scale);
  attend_batch(call, batch);
}

void cascade_attention(const Call& call) {
  const auto args = CascadeArgs::read(call.inputs, call.params);
  const auto cuts = [&](const Request& request) {
    return std::vector<int64_t>{0, args.common_prefix_len, request.keys};
  };
  attend_batch(call, {.args = args.whole, .cuts = cuts});
}

void merge_states(const Call& call) {
  const ModelOptions& options = call.options;
  const Tensor& out = call.outputs.at("out");
  Tensor outs = call.inputs.at("outs");
  const Tensor lses =
      options.lse_heads_first ? call.inputs.at("lses").transposed(1, 2) : call.inputs.at("lses");
  Tensor suffix_lses = lses;
  if (call.has(Fault::dense_suffix_lses)) suffix_lses.strides = {lses.strides[0], lses.shape[2], 1};
  if (call.has(Fault::outs_by_out_strides)) std::ranges::copy(out.strides, outs.strides.begin() + 1);

  const int64_t out_state = MergeStatesArgs::read({{"outs", outs}, {"lses", lses}}, call.params).out_state;
  const Flash flash(call, outs.dtype);
  const Rounder weights =
      Rounder::of(options, "weights", options.weights == "auto" ? "f32" : options.weights, outs.dtype);
  for (int64_t t = 0; t < out.shape[0]; ++t) {
    for (int64_t h = 0; h < out.shape[1]; ++h) {
      std::vector<State> states(outs.shape[0], {Floats(round_up(out.shape[2], Matrix::kLanes))});
      for (int64_t s = 0; s < outs.shape[0]; ++s) {
        const auto lse = static_cast<float>((s == 0 ? lses : suffix_lses).real(s, t, h));
        if (std::isinf(lse)) continue;
        states[s].lse = options.lse_in_base_2 ? lse / kLog2e : lse;
        load_row(outs, outs.at(s, t, h), states[s].out);
      }
      State merged = flash.merge(states, weights);
      if (call.has(Fault::lse_overwritten_early) && out_state >= 0) {  // a later block reads the merged LSE
        states[out_state].lse = merged.lse;
        const Floats late = flash.merge(states, weights).out;
        const int64_t early = channels_in_first_block(out, t * out.shape[1] + h);
        std::copy(late.begin() + early, late.end(), merged.out.begin() + early);
      }
      flash.finish(std::move(merged), kNothing, out, t, h);
    }
  }
}

}  // namespace attncheck::faults
