#include "harness/ops/cache/kv_form_spec.h"

#include "harness/ops/attention/opt_in_forms.h"

namespace attncheck {
namespace {

const Names kKvFormSettings{"kv_format", "token_dtype", "scale_dtype", "swizzle_v", "cache_layout"};
const Names kCacheLayoutNames{"none", "striped", "shuffled"};
constexpr int64_t kSwizzledTokens = 4;

// The setting `name` chooses among the types if it applies. Otherwise there is only one.
DType draw_type_if(bool applies, Draw& d, const char* name, const DTypes& types) {
  if (!applies) {
    leave_out_unless_pinned_on(d, name);
    return types[0];
  }
  Draw::Weighted options;
  for (const DType type : types) options.emplace_back(name_of(type), 1);
  return dtype_named(d.choice(name, options));
}

}  // namespace

SettingRows<KvFormSpec, KvCache> KvFormSpec::settings() {
  SettingRows<KvFormSpec, KvCache> rows;
  const auto add_choice = [&](const char* name, const Names& choices) {
    return rows.add(Setting::opt_in(Setting::choice(name, choices, choices[0]), choices[0]));
  };
  add_choice("kv_format", kKvFormatNames).read([](const KvCache& c) { return c.form.format; }).shown();
  add_choice("token_dtype", names_of(KvForm{KvFormat::token}.code_types())).read([](const KvCache& c) {
    return c.form.format == KvFormat::token ? std::optional(c.codes.given.dtype) : std::nullopt;
  });
  add_choice("scale_dtype", names_of(KvForm{KvFormat::q8_0}.scale_types()))
      .read([](const KvCache& c) {
        return c.form.format == KvFormat::q8_0 ? std::optional(c.scales->given.dtype) : std::nullopt;
      })
      .shown();
  rows.add(Setting::opt_in(Setting::flag("swizzle_v"), false))
      .read([](const KvCache& c) {
        return c.form.format == KvFormat::nvfp4 ? std::optional(c.form.swizzle_v) : std::nullopt;
      })
      .shown();
  add_choice("cache_layout", kCacheLayoutNames).read([](const KvCache& c) {
    return c.form.has_stripes() ? kKvLayoutNames[static_cast<size_t>(c.form.layout)] : kCacheLayoutNames[0];
  });
  return rows;
}

KvFormSpec KvFormSpec::draw(Draw& d, const DrawContext& context) {
  KvFormSpec s;
  if (!allows_any_on(d, kKvFormSettings)) return s;
  const bool kept_plain = is_kept_plain(d, context, kKvFormSettings);
  const auto choose = [&](const char* name, bool is_possible, Draw::Weighted options) {
    if (!is_possible || (kept_plain && d.allowed().allows(name, options[0].first))) options.resize(1);
    return d.choice(name, options);
  };
  s.format = enum_named<KvFormat>(
      "kv_format", choose("kv_format", true, {{"plain", 5}, {"token", 4}, {"q8_0", 2}, {"nvfp4", 3}}),
      kKvFormatNames);
  if (s.has_scales()) {
    const KvForm form{s.format};
    s.code_type = draw_type_if(s.format == KvFormat::token, d, "token_dtype", form.code_types());
    s.scale_type = draw_type_if(s.format == KvFormat::q8_0, d, "scale_dtype", form.scale_types());
  } else {
    for (const char* name : {"token_dtype", "scale_dtype"}) leave_out_unless_pinned_on(d, name);
  }
  if (s.format == KvFormat::nvfp4) {
    s.swizzle_v = d.flag("swizzle_v", 0.5);
  } else {
    leave_out_unless_pinned_on(d, "swizzle_v");
  }
  s.cache_layout = enum_named<CacheLayout>(
      "cache_layout", choose("cache_layout", !s.has_scales(), {{"none", 1}, {"striped", 3}, {"shuffled", 3}}),
      kCacheLayoutNames);
  return s;
}

std::vector<KvFormSpec> KvFormSpec::shrinks() const {
  Shrinks<KvFormSpec> shrinks(*this);
  shrinks.change([](KvFormSpec& s) { s = {}; });
  shrinks.set(&KvFormSpec::swizzle_v, false);
  return shrinks.take();
}

KvForm KvFormSpec::form(bool heads_first) const {
  const std::array layouts{heads_first ? KvLayout::hnd : KvLayout::nhd, KvLayout::striped,
                           KvLayout::shuffled};
  return {format, layouts.at(static_cast<size_t>(cache_layout)), swizzle_v};
}

Params KvFormSpec::params(bool heads_first, const Contract& contract) const {
  const KvForm made = form(heads_first);
  Params all{{"layout", kKvLayoutNames[static_cast<size_t>(made.layout)]}};
  if (made.has_scales()) all["kv_format"] = kKvFormatNames[static_cast<size_t>(made.format)];
  if (swizzle_v || (format == KvFormat::nvfp4 && contract.supports.allows_on("swizzle_v")))
    all["swizzle_v"] = swizzle_v;
  return all;
}

int64_t KvFormSpec::page_unit(DType codes) const {
  if (cache_layout == CacheLayout::shuffled) return stripe_of(codes);
  return swizzle_v ? kSwizzledTokens : 1;
}

int64_t KvFormSpec::head_unit(KvPart part, DType codes) const {
  if (has_stripes()) return part == KvPart::keys ? stripe_of(codes) : 1;
  return form(false).block(1) * (swizzle_v && part == KvPart::values ? kSwizzledTokens : 1);
}

}  // namespace attncheck
