#include "harness/ops/mla/sparse_mla_spec.h"

#include <cmath>

#include "core/json.h"
#include "core/mla/mla.h"
#include "harness/generate/schedule.h"

namespace attncheck {
namespace {

// Multiply-adds in one case, by Size.
constexpr int64_t kMostSparseWork[] = {100'000'000, 20'000'000'000};

void draw_formats(SparseMlaSpec& s, Draw& d) {
  const std::string format = d.choice("cache_format", {{"v32", 9}, {"v4", 1}, {"v41", 1}, {"v41_fp4", 1}});
  s.cache_format = enum_named<CacheFormat>("cache_format", format, kCacheFormatNames);
  s.extra_cache = d.flag("extra_cache", s.has_fixed_widths() ? 0.6 : 0.12);
  if (s.extra_cache) {
    // An engine pairs these two formats. Any other pair is legal too.
    const double of_fp4 = s.cache_format == CacheFormat::v41 ? 6 : 1;
    s.extra_format =
        d.choice("extra_format", {{"same", 8}, {"v32", 1}, {"v4", 1}, {"v41", 1}, {"v41_fp4", of_fp4}});
  } else {
    for (const char* name : {"extra_format", "extra_topk", "extra_page_size", "extra_length"})
      d.leave_out(name);
  }
  s.packed = s.packed || s.has_fixed_widths();
}

void draw_widths(SparseMlaSpec& s, Draw& d, bool real) {
  if (s.has_fixed_widths()) {
    s.dense.latent_dim = PackedEntry::kV4Numbers;
    d.require("rope_dim", s.dense.rope_dim = 0);
  } else {
    s.dense.draw_entry(d, real);
    if (s.packed) s.dense.latent_dim = round_up(s.dense.latent_dim, PackedEntry::kBlock);
  }
  d.require("latent_dim", s.dense.latent_dim);
}

int64_t propose_topk(Draw& d, bool real) {
  if (d.chance(0.5)) return d.log_between(1, real ? 130 : 600) - (d.chance(0.1) ? 1 : 0);
  return d.one_of({16, 32, 64, 64, 128, real ? 128 : 256}) + d.between(-1, 1);
}

// DeepSeek V4's second lists have 512 entries or more, and its pages of compressed entries 64 or 2.
void draw_extra_list(SparseMlaSpec& s, Draw& d, bool real, bool whole_topk) {
  const auto size = [&](const char* name, int64_t first, const std::function<int64_t()>& propose) {
    const auto drawn = std::get<int64_t>(d.optional(name, 0.85, [&] { return Value(propose()); }));
    if (drawn == first) d.require_each(name, {});  // a case has the setting only where the two differ
    return drawn;
  };
  s.extra_topk = size("extra_topk", s.topk, [&] {
    return whole_topk ? 512 : d.chance(0.08) ? 0 : propose_topk(d, real);
  });
  s.extra_page_size = size("extra_page_size", s.dense.attention.page_size, [&] {
    return d.chance(0.25) ? d.log_between(1, 300) : d.one_of({1, 2, 2, 16, 64, 64});
  });
  s.extra_length = d.flag("extra_length", 0.5);
}

}  // namespace

SparseMlaSpec SparseMlaSpec::draw(Draw& d, const DrawContext& context) {
  const bool full = context.size == Size::full;
  const bool real = full ? !is_due(context, 5, 0) : is_due(context, 5, 2);
  const bool whole_topk = real && (full || is_due(context, 50, 7));
  SparseMlaSpec s;
  const AllowedSettings& allowed = d.allowed();
  const bool may_be_plain = std::any_of(kInputTypes.begin(), kInputTypes.end(), [&](DType type) {
    return allowed.allows("kv_dtype", name_of(type));
  });
  s.packed = allowed.allows("kv_dtype", "packed") && (!may_be_plain || d.chance(real ? 0.75 : 0.3));
  draw_formats(s, d);
  draw_widths(s, d, real);
  const bool has_f32_scales = s.packed && (s.cache_format == CacheFormat::v32 || s.extra_format == "v32");
  s.pow2_scale = has_f32_scales && d.flag("pow2_scale", 0.2);
  if (!has_f32_scales) d.leave_out("pow2_scale");

  AttentionDraw attention(d);
  if (s.packed) {
    attention.limit("kv_dtype", "any");
    for (const char* name : {"descale", "wide_descale"}) attention.limit(name, false);
  }
  for (const char* size : {"batch", "lq", "lk", "group"}) attention.limit(size, 1);
  for (const char* flag : {"many_tiles", "long_context", "empty_rows"}) attention.limit(flag, false);
  if (real) attention.prefer("page_size", {1, 64});
  if (d.chance(0.25)) attention.prefer("sinks", true);
  AttentionSpec& a = s.dense.attention = attention.draw(context);
  a.requests.clear();
  const bool of_model = d.given().scale > 0;
  if (of_model)
    a.scale_factor = d.given().scale * std::sqrt(static_cast<double>(s.dense.latent_dim + s.dense.rope_dim));
  if (s.packed && is_fp8(a.dtype)) d.rule_out("kv_dtype");
  if (s.packed) {
    a.kv_dtype = a.dtype;
    d.require("kv_dtype", "packed");
    d.require("descale", "none");
    d.require("wide_descale", false);
  }
  a.group = d.integer("heads", [&] {
    if (real) return whole_topk && !full ? 16 : d.one_of({16, 32, 64, 128});
    return d.one_of({1, 2, 3, 4, 8, 16, 17, 33});
  });

  s.topk = d.integer("topk", [&] {
    if (whole_topk) return int64_t{s.extra_cache ? 128 : 2048};
    return s.extra_cache && d.chance(0.08) ? 0 : propose_topk(d, real);
  });
  if (s.extra_cache) draw_extra_list(s, d, real, whole_topk);
  const int64_t keys = s.topk + (s.extra_cache ? s.extra().topk : 0);
  const int64_t work =
      round_up(a.group, 16) * round_up(keys + 1, 32) * (2 * s.dense.latent_dim + s.dense.rope_dim + 64);
  // With a model's heads and top-k, the budget alone would never allow a second token.
  const int64_t most_tokens =
      std::clamp<int64_t>(kMostSparseWork[full ? 1 : 0] / work, of_model ? 3 : 1, full ? 512 : 9);
  s.tokens =
      d.integer("tokens", [&] { return has_no_requests(context) ? 0 : d.log_between(1, most_tokens); });
  if (static_cast<double>(s.tokens + 1024) * static_cast<double>(keys + a.group * 1024) > 4e9)
    d.rule_out("at most 4e9 numbers in a case");

  s.topk_length = d.flag("topk_length", a.mixed_indices ? 1 : 0.4);
  if (a.mixed_indices && !s.topk_length) d.rule_out("mixed_indices");
  const bool lists = s.tokens > 0 && s.topk > 0;
  const bool all_valid = contains(context.contract.finite_unused, "indices") ||
                         (s.extra_cache && contains(context.contract.finite_unused, "extra_indices"));
  s.negative_indices = d.flag("negative_indices", lists && s.topk > 1 && !all_valid ? 0.6 : 0);
  s.duplicates = d.flag("duplicates", lists && s.topk > 2 ? 0.25 : 0);
  if (s.least_listed() > (lists ? s.topk : 1)) d.rule_out(s.duplicates ? "duplicates" : "negative_indices");
  const bool may_empty =
      s.tokens > 1 && (s.extra_cache ? s.may_have_empty_list() && s.extra().may_have_empty_list()
                                     : s.topk_length || s.negative_indices);
  s.empty_rows = may_empty && d.flag("empty_rows", 0.35);
  d.require("empty_rows", s.empty_rows || (s.tokens > 0 && keys == 0));
  return s;
}

SparseMlaSpec SparseMlaSpec::extra() const {
  SparseMlaSpec second = *this;
  second.extra_cache = false;
  if (extra_format != "same")
    second.cache_format = enum_named<CacheFormat>("extra_format", extra_format, kCacheFormatNames);
  if (extra_topk >= 0) second.topk = extra_topk;
  if (extra_page_size > 0) second.dense.attention.page_size = extra_page_size;
  second.topk_length = extra_length;
  return second;
}

std::vector<SparseMlaSpec> SparseMlaSpec::shrinks() const {
  using S = SparseMlaSpec;
  Shrinks<S> shrinks(*this);
  shrinks.lower(&S::tokens, 1);
  shrinks.lower(&S::topk, 1);
  // A size that equals the first cache's is not held to its own limits, so none is tried.
  shrinks.lower(extra_topk, 1, [](S& s, int64_t k) { s.extra_topk = k == s.topk ? s.extra_topk : k; });
  shrinks.lower(extra_page_size, 1, [](S& s, int64_t size) {
    if (size != s.dense.attention.page_size) s.extra_page_size = size;
  });
  shrinks.change([](S& s) {
    s.packed = false;
    s.cache_format = CacheFormat::v32;
    s.extra_format = "same";
  });
  settings_of<S>().shrink(shrinks);
  for (const MlaSpec& simpler : dense.shrinks()) {
    if (has_fixed_widths() && simpler.latent_dim != dense.latent_dim) continue;
    if (!packed || simpler.latent_dim % PackedEntry::kBlock == 0) shrinks.set(&S::dense, simpler);
  }
  return shrinks.take();
}

}  // namespace attncheck
