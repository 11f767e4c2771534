#include "harness/ops/attention/dense_draw.h"

#include <algorithm>
#include <array>

#include "harness/generate/draw.h"

namespace attncheck {
namespace {

// Every request takes the lengths of the one with the most keys. The batch is cut to about three times its
// cost.
void equalize_lengths(AttentionSpec& s, Draw& d) {
  if (s.padding > 0) d.rule_out("padding");
  if (s.requests.empty()) return;
  const RequestSpec longest =
      std::ranges::max(s.requests, {}, [](const RequestSpec& r) { return std::pair(r.queries > 0, r.keys); });
  const auto cost = [](const RequestSpec& r) { return (r.queries + 16) * (r.keys + 64); };
  int64_t total = 0;
  for (const RequestSpec& request : s.requests) total += cost(request);
  const int64_t batch = std::min(std::ssize(s.requests), 3 * total / cost(longest));
  if (d.allowed().allows("batch", batch)) s.requests.resize(batch);
  for (RequestSpec& request : s.requests) request = {request.id, longest.queries, longest.keys};
  require_requests(d, s.requests);
  d.require("lq_above_lk", longest.queries > longest.keys);
}

Mask draw_pattern(Draw& d) {
  constexpr std::array kPatterns{Mask::random, Mask::blocks, Mask::padded, Mask::padded_causal};
  return kPatterns.at(d.between(0, std::ssize(kPatterns) - 1));
}

// PyTorch takes a bias in fp32 or in q's type, and so a dense case has no other.
void draw_bias(AttentionSpec& s, Draw& d) {
  Draw::Weighted types;
  if (!d.allowed().allows("head_bias", true) || d.allowed().allows("head_bias", false))
    types.emplace_back("none", 8);
  for (const DType type : kOutputTypes) {
    if (!s.dense || type == s.dtype || type == DType::f32)
      types.emplace_back(name_of(type), type == s.dtype ? 3 : 1);
  }
  s.bias = enum_named<BiasType>("bias", d.choice("bias", types), kBiasTypeNames);
  s.head_bias = d.flag_if(s.bias != BiasType::none && s.heads() > 1, "head_bias", 0.5);
  if (s.bias == BiasType::none) return;
  s.bias_mask = d.chance(0.7) ? draw_pattern(d) : Mask::none;
  s.bias_spread = s.bias_mask == Mask::none || d.chance(0.4) ? d.real(0.5, 4) : 0;
  constexpr std::array kHiding{-kInfinity, -kInfinity, -1e300, -1e9, -1e4};
  s.hiding_bias = kHiding.at(d.between(0, std::ssize(kHiding) - 1));
}

void draw_mask(AttentionSpec& s, Draw& d) {
  const AllowedSettings& allowed = d.allowed();
  const bool wants_one = s.dense || allowed.allows("head_mask", true);
  if (wants_one && s.mask == Mask::none && s.chunk == 0 && !s.spans && allowed.allows("custom_mask", true) &&
      (d.chance(0.25) || !allowed.allows("head_mask", false))) {
    s.mask = draw_pattern(d);
    d.require("custom_mask", true);
    s.mask_dtype = dtype_named(d.choice("mask_dtype", {{"u8", 1}, {"bool", 1}}));
  }
  s.head_mask = d.flag_if(s.mask != Mask::none, "head_mask", 0.5);
}

// A dense call has at most one of a bias, a mask and `causal`.
void keep_one_rule(AttentionSpec& s, Draw& d) {
  if (s.bias != BiasType::none) {
    s.mask = Mask::none;
    s.head_mask = false;
    d.require("custom_mask", false);
    d.require("head_mask", false);
  }
  if (s.bias == BiasType::none && s.mask == Mask::none) return;
  s.causal = false;
  d.require("causal", false);
}

}  // namespace

AttentionSpec with_dense_forms(AttentionSpec spec, Draw& d) {
  const auto is_allowed = [&](const char* name) { return d.allowed().allows_on(name); };
  if (std::ranges::none_of(std::array{"dense", "top_left", "bias", "head_bias", "head_mask"}, is_allowed))
    return spec;
  spec.dense = d.flag("dense", 0.25);
  if (spec.dense) equalize_lengths(spec, d);
  spec.top_left = d.flag_if(!spec.positions, "top_left", 0.3);
  draw_bias(spec, d);
  draw_mask(spec, d);
  spec.shared_pattern = spec.dense && d.chance(0.3);
  if (spec.dense) keep_one_rule(spec, d);

  // No row is empty as long as each query has its own key, and sees it.
  const bool hides = spec.mask != Mask::none || spec.bias_mask != Mask::none;
  const bool by_position = spec.window_left >= 0 || spec.window_right >= 0 || spec.chunk > 0 || spec.chosen;
  if (spec.keep_own_key && ((hides && has_more_queries_than_keys(spec.requests)) ||
                            (spec.top_left && (by_position || (spec.causal && hides)))))
    d.rule_out("empty_rows");
  return spec;
}

// Rows are padded to a tile, or are the end of a wider mask, as under a window.
AttentionSpec with_mask_stride(AttentionSpec spec, Draw& d) {
  if (spec.mask == Mask::none && spec.bias == BiasType::none) {
    d.require("mask_stride", int64_t{0});
    return spec;
  }
  const int64_t longest = most_keys(spec.requests);
  spec.mask_stride = std::get<int64_t>(d.optional("mask_stride", 0.5, [&] {
    return d.chance(0.5) ? round_up(longest, d.one_of({8, 32, 64, 256})) : longest + d.log_between(1, 300);
  }));
  if (spec.mask_stride == 0) return spec;
  int64_t entries = 0;
  int64_t used = 0;
  for (const RequestSpec& request : spec.requests) {
    entries += request.queries * spec.mask_stride;
    used += request.queries * request.keys;
  }
  constexpr int64_t kMostUnused = 8'000'000;  // short requests beside a long one leave many entries unused
  const int64_t rows = spec.head_mask || spec.head_bias ? spec.heads() : 1;
  if (spec.mask_stride < longest || rows * (entries - 2 * used) > kMostUnused) d.rule_out("mask_stride");
  return spec;
}

}  // namespace attncheck
