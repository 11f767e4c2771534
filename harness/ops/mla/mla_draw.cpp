// Draws and shrinks specs of latent attention.
#include "core/json.h"
#include "harness/generate/schedule.h"
#include "harness/ops/mla/mla_spec.h"

namespace attncheck {
namespace {

// Multiply-adds in one case's projection, by Size.
constexpr double kMostProjected[] = {1e8, 2e10};

// Attention's own settings, and those of placement as the outer operation has them.
Settings attention_settings_within(const AllowedSettings& outer) {
  Settings all = settings_of<AttentionSpec>().settings();
  for (const char* name : {"poison", "calls", "strided", "far_offsets"}) all.push_back(outer.setting(name));
  return all;
}

// What the outer operation's limits allow of attention's settings, and the names of those that they limit.
struct InnerLimits {
  AllowedSettings allowed;
  Names limited;
};

InnerLimits inner_limits(const AllowedSettings& outer, const Json& outer_limits) {
  InnerLimits inner{AllowedSettings(attention_settings_within(outer)), {}};
  for (const Setting& setting : settings_of<AttentionSpec>().settings()) {
    const bool is_free = contains({"custom_scale", "unequal_head_dims", "other_kv_dtype"}, setting.name);
    if (setting.off && !is_free && !outer.has(setting.name)) inner.allowed.restrict(setting.name, false);
  }
  inner.allowed.restrict("form", "block_table");
  inner.allowed.restrict("layout", "NHD");
  inner.allowed.restrict("kv_heads", 1);
  for (const auto& item : outer_limits.items()) {
    if (!inner.allowed.has(item.key())) continue;
    Json allowed = item.value();
    if (allowed != "any") inner.limited.push_back(item.key());
    if (const Setting& setting = outer.setting(item.key()); setting.kind == Setting::Kind::choice) {
      allowed = Json::array();
      for (const std::string& choice : inner.allowed.setting(setting.name).choices) {
        if (contains(setting.choices, choice) && outer.allows(setting.name, choice))
          allowed.push_back(choice);
      }
    }
    if (!allowed.empty()) inner.allowed.restrict(item.key(), allowed);
  }
  return inner;
}

// A plan draws thousands of specs under the same limits, and translating those takes longer than a draw. The
// features show the choices that a missing promise withholds.
const InnerLimits& kept_inner_limits(const AllowedSettings& outer) {
  thread_local std::pair<Json, Names> kept_for;
  thread_local InnerLimits kept;
  std::pair wanted(outer.to_json(), outer.features());
  if (wanted != kept_for) {
    kept = inner_limits(outer, wanted.first);
    kept_for = std::move(wanted);
  }
  return kept;
}

void limit_widths(AttentionDraw& draw, int64_t head_dim, int64_t head_dim_v) {
  draw.limit("head_dim", head_dim);
  draw.limit("head_dim_v", head_dim_v);
  draw.limit("unequal_head_dims", head_dim != head_dim_v);
}

}  // namespace

AttentionDraw::AttentionDraw(Draw& outer) : outer_(outer) {
  const InnerLimits& inner = kept_inner_limits(outer.allowed());
  allowed_ = inner.allowed;
  limited_ = inner.limited;
}

void AttentionDraw::prefer(const std::string& name, const Json& allowed) {
  if (outer_.given().batch != nullptr && (name == "batch" || name == "lq")) return;
  if (!contains(limited_, name)) limit(name, allowed);
}

AttentionSpec AttentionDraw::draw(const DrawContext& context) {
  Draw inner(outer_, allowed_);
  AttentionSpec spec = AttentionSpec::draw(inner, context);
  if (!inner.conflict().empty()) outer_.rule_out(inner.conflict());
  if (spec.mask == Mask::none && outer_.allowed().has("mask_dtype")) outer_.leave_out("mask_dtype");
  if (!spec.sinks && outer_.allowed().has("sink_dtype")) outer_.leave_out("sink_dtype");
  spec.group = spec.heads();
  spec.kv_heads = 1;
  spec.head_dim = spec.head_dim_v = 8;
  return spec;
}

SettingRows<AttentionSpec, AttentionArgs> latent_settings(Names more) {
  more.insert(more.end(), {"dtype", "out_dtype", "other_out_dtype", "index_dtype", "mixed_indices",
                           "negative_scale", "family", "page_size"});
  return settings_of<AttentionSpec>().only(more);
}

void MlaSpec::draw_entry(Draw& d, bool real) {
  latent_dim = d.integer("latent_dim", [&] {
    if (real) return int64_t{512};
    return d.chance(0.2) ? 8 * d.log_between(1, 64) : d.one_of({16, 32, 32, 48, 64, 64, 128});
  });
  rope_dim = d.integer("rope_dim", [&] { return real ? 64 : d.one_of({0, 8, 8, 8, 16, 16, 24, 32, 64}); });
}

MlaSpec MlaSpec::draw_decode(Draw& d, const DrawContext& context) {
  const bool full = context.size == Size::full;
  const bool real_and_long = is_due(context, 100, 3);
  const bool real = full ? !is_due(context, 5, 0) : is_due(context, 5, 2) || real_and_long;
  MlaSpec s;
  s.draw_entry(d, real);
  const int64_t heads = d.integer("heads", [&] {
    if (real) return real_and_long ? 16 : d.one_of({16, 16, 32, 64, 128, 128});
    return d.one_of({1, 2, 3, 4, 5, 8, 12, 16, 17, 33, 40});
  });
  AttentionDraw attention(d);
  attention.limit("group", heads);
  limit_widths(attention, s.latent_dim + s.rope_dim, s.latent_dim);
  if (real || d.chance(0.75)) attention.prefer("lq", {{"max", d.one_of({2, 4, 8, 8})}});
  if (real) attention.prefer("page_size", {1, 32, 64});
  if (real && !full) attention.prefer("batch", {{"max", 3}});
  s.attention = attention.draw(context);
  s.split_q = d.flag("split_q", 0.3);
  if (s.split_q && s.rope_dim == 0) d.rule_out("split_q");
  s.v_descale = d.flag_if(s.attention.descale != Scope::none, "v_descale", 0.4);
  return s;
}

MlaSpec MlaSpec::draw_prefill(Draw& d, const DrawContext& context) {
  const bool full = context.size == Size::full;
  const bool real = full ? !is_due(context, 5, 0) : is_due(context, 9, 2);
  MlaSpec s;
  s.draw_entry(d, real);
  s.nope_dim = d.integer("nope_dim", [&] { return real ? 128 : d.one_of({8, 16, 16, 24, 32, 64}); });
  s.head_dim_v = d.integer("head_dim_v", [&] { return real ? 128 : d.one_of({8, 16, 16, 32, 40, 64}); });
  const int64_t most_heads =
      d.integer("heads", [&] { return real ? d.one_of({16, 16, 128}) : d.one_of({1, 2, 2, 3, 4}); });
  if (most_heads * (s.nope_dim + s.head_dim_v) * s.latent_dim > 1'000'000'000) {
    d.rule_out("at most 1e9 numbers in kv_b_proj");
    return s;
  }
  AttentionDraw attention(d);
  attention.limit("group", 1);
  attention.limit("kv_heads", most_heads);
  limit_widths(attention, s.nope_dim + s.rope_dim, s.head_dim_v);
  if (real) attention.prefer("page_size", {1, 32, 64});
  if (real && !full) attention.prefer("batch", {{"max", 2}});
  s.attention = attention.draw(context);
  if (s.rope_dim == 0 && (s.attention.family == Family::needle || s.attention.family == Family::shifted))
    d.rule_out("family");  // only a rotary channel reaches the logits as it is

  int64_t keys = 0;
  int64_t prefix = 1;
  for (const RequestSpec& request : s.attention.requests) {
    keys += round_up(request.keys, 64);
    prefix = std::max(prefix, request.keys - request.queries);
  }
  const auto work =
      static_cast<double>(keys) * static_cast<double>(s.latent_dim * (s.nope_dim + s.head_dim_v));
  for (int64_t& heads = s.attention.group; heads > 1 && d.allowed().allows("heads", heads / 2) &&
                                           work * static_cast<double>(heads) > kMostProjected[full ? 1 : 0];)
    heads /= 2;
  d.require("heads", s.attention.group);
  s.chunk_tokens = std::get<int64_t>(d.optional("chunk_tokens", 0.5, [&] {
    return d.chance(0.5) ? round_up(ceil_div(prefix, d.between(2, 4)), 16) : d.between(1, prefix + 1);
  }));
  return s;
}

std::vector<MlaSpec> MlaSpec::shrinks() const {
  using S = MlaSpec;
  Shrinks<S> shrinks(*this);
  shrinks.lower_to(&S::latent_dim, {16, 32, 128});
  for (AttentionSpec simpler : attention.shrinks()) {
    if (simpler.form == KeyForm::ragged) simpler.form = KeyForm::block_table;
    shrinks.set(&S::attention, simpler);
  }
  for (const auto width : {&S::rope_dim, &S::nope_dim, &S::head_dim_v}) shrinks.lower_to(width, {8, 16});
  for (const auto flag : {&S::split_q, &S::v_descale}) shrinks.set(flag, false);
  shrinks.set(&S::chunk_tokens, 0);
  return shrinks.take();
}

}  // namespace attncheck
