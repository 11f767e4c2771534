#include "harness/ops/cache/kv_form_spec.h"

namespace attncheck {
namespace {

const Names kFormatSettingNames{"plain", "token", "token_i8", "q8_0", "q8_0_f32", "nvfp4"};
const Names kStripesNames{"none", "striped", "shuffled"};
constexpr int64_t kSwizzledTokens = 4;

KvFormSpec::Kind format_setting_of(const KvCache& cache) {
  using enum KvFormSpec::Kind;
  switch (cache.form.format) {
    case KvFormat::token: return cache.codes.given.dtype == DType::i8 ? token_i8 : token;
    case KvFormat::q8_0: return cache.scales->given.dtype == DType::f32 ? q8_0_f32 : q8_0;
    case KvFormat::nvfp4: return nvfp4;
    default: return plain;
  }
}

KvFormSpec::Stripes stripes_of(const KvCache& cache) {
  using enum KvFormSpec::Stripes;
  if (!cache.form.has_stripes()) return none;
  return cache.form.layout == KvLayout::striped ? striped : shuffled;
}

}  // namespace

SettingRows<KvFormSpec, KvCache> KvFormSpec::settings() {
  SettingRows<KvFormSpec, KvCache> rows;
  rows.add(Setting::opt_in(Setting::choice("kv_format", kFormatSettingNames, "plain"), "plain"))
      .member(&KvFormSpec::format)
      .read(format_setting_of)
      .shown();
  rows.add(Setting::opt_in(Setting::flag("swizzle_v"), false))
      .member(&KvFormSpec::swizzle_v)
      .read([](const KvCache& cache) { return cache.form.swizzle_v; })
      .shown();
  rows.add(Setting::opt_in(Setting::choice("stripes", kStripesNames, "none"), "none"))
      .member(&KvFormSpec::stripes)
      .read(stripes_of);
  return rows;
}

KvFormSpec KvFormSpec::draw(Draw& d) {
  KvFormSpec s;
  const Draw::Weighted formats{{"plain", 11}, {"token", 1},      {"token_i8", 1},
                               {"q8_0", 0.7}, {"q8_0_f32", 0.3}, {"nvfp4", 1.5}};
  s.format = enum_named<Kind>("kv_format", d.choice("kv_format", formats), kFormatSettingNames);
  s.swizzle_v = d.flag_if(s.format == Kind::nvfp4, "swizzle_v", 0.5);
  Draw::Weighted stripes{{"none", 9}};
  if (s.format == Kind::plain) stripes.insert(stripes.end(), {{"striped", 1}, {"shuffled", 1}});
  s.stripes = enum_named<Stripes>("stripes", d.choice("stripes", stripes), kStripesNames);
  return s;
}

std::vector<KvFormSpec> KvFormSpec::shrinks() const {
  Shrinks<KvFormSpec> shrinks(*this);
  shrinks.change([](KvFormSpec& s) { s = {}; });
  if (format == Kind::nvfp4) shrinks.set(&KvFormSpec::swizzle_v, false);
  return shrinks.take();
}

KvForm KvFormSpec::form(bool heads_first) const {
  constexpr std::array kFormats{KvFormat::plain, KvFormat::token, KvFormat::token,
                                KvFormat::q8_0,  KvFormat::q8_0,  KvFormat::nvfp4};
  const std::array layouts{heads_first ? KvLayout::hnd : KvLayout::nhd, KvLayout::striped,
                           KvLayout::shuffled};
  return {kFormats.at(static_cast<size_t>(format)), layouts.at(static_cast<size_t>(stripes)), swizzle_v};
}

Params KvFormSpec::params(bool heads_first, const Contract& contract) const {
  const KvForm made = form(heads_first);
  Params all{{"layout", kKvLayoutNames[static_cast<size_t>(made.layout)]}};
  if (made.has_scales()) all["kv_format"] = kKvFormatNames[static_cast<size_t>(made.format)];
  if (swizzle_v || (format == Kind::nvfp4 && contract.supports.allows_on("swizzle_v")))
    all["swizzle_v"] = swizzle_v;
  return all;
}

std::optional<DType> KvFormSpec::code_type() const {
  if (format == Kind::plain || format == Kind::token) return std::nullopt;
  return format == Kind::nvfp4 ? DType::u8 : DType::i8;
}

DType KvFormSpec::scale_type() const {
  return format == Kind::q8_0_f32 ? DType::f32 : form(false).scale_types().front();
}

int64_t KvFormSpec::page_unit(DType codes) const {
  if (stripes == Stripes::shuffled) return stripe_of(codes);
  return swizzle_v ? kSwizzledTokens : 1;
}

int64_t KvFormSpec::head_unit(KvPart part, DType codes) const {
  if (stripes != Stripes::none) return part == KvPart::keys ? stripe_of(codes) : 1;
  return form(false).block(1) * (swizzle_v && part == KvPart::values ? kSwizzledTokens : 1);
}

}  // namespace attncheck
