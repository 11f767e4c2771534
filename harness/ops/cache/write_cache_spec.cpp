#include "harness/ops/cache/write_cache_spec.h"

#include "core/limits.h"

namespace attncheck {
namespace {

using KvScale = KvCacheSpec::Scale;
const Names kKvScaleNames{"none", "tensor", "head"};

// The cache's type, if it is not the input's.
std::optional<DType> draw_cache_type(Draw& d, DType input, double packed_weight) {
  Draw::Weighted options{{name_of(input), 3}, {"e4m3fn", 2}, {"e4m3fnuz", 2}, {"e5m2", 1.5}};
  if (packed_weight > 0) options.emplace_back("packed", packed_weight);
  const std::string name = d.choice("kv_dtype", options);
  const DType type = name == "packed" ? DType::u8 : dtype_named(name);
  return type == input ? std::nullopt : std::optional(type);
}

Tensor given_scales(const BlockValues& values, int64_t count, KeyedRandom random) {
  Tensor scales = Tensor::zeros(DType::f32, {count});
  for (int64_t i = 0; i < count; ++i) scales.write(scales.at(i), values.given_scale(random[i]));
  return scales;
}

// Numbers in blocks that get their own scales.
void fill_blocks(std::span<double> row, const BlockValues& values, const BlockScaling& rule,
                 KeyedRandom random) {
  const int64_t size = rule.block > 0 ? rule.block : std::ssize(row);
  for (int64_t first = 0; first < std::ssize(row); first += size)
    values.fill(row.subspan(first, size), rule, random[first]);
}

// `write_kv_cache` has no families for the edges of a block's scale, so its `wide` takes turns with those.
BlockValues with_scale_edges(BlockValues values, KeyedRandom random) {
  using enum BlockFamily;
  if (values.family == wide) values.family = std::array{wide, zeros, tiny, powers}.at(random.below(4));
  return values;
}

KvScale scale_scope(const WriteKvCacheArgs& a) {
  const auto by_head = [](const CachePart& part) { return part.scale && part.scale->strides[0] != 0; };
  return by_head(a.k) || by_head(a.v) ? KvScale::head
         : a.k.scale || a.v.scale     ? KvScale::tensor
                                      : KvScale::none;
}

}  // namespace

SlotArgs slots_of(const WriteKvCacheArgs& args) {
  return {args.mapping, args.k.rows.shape[0], args.k.page_size()};
}
SlotArgs slots_of(const WriteMlaCacheArgs& args) {
  return {args.mapping, args.latent.shape[0], args.page_size()};
}

std::string cache_type_of(const Tensor& cache) {
  return cache.dtype == DType::u8 ? "packed" : name_of(cache.dtype);
}

SettingRows<KvCacheSpec, WriteKvCacheArgs> KvCacheSpec::settings() {
  using S = KvCacheSpec;
  using A = WriteKvCacheArgs;
  SettingRows<S, A> rows;
  rows.add_part(BlockValues::settings(false), &S::values, [](const A& a) { return a.k.rows; });
  rows.add_part(SlotSpec::settings(), &S::slots, [](const A& a) { return slots_of(a); });
  rows.add(Setting::choice("kv_dtype", names_of(kInputTypes))).read([](const A& a) {
    return a.form().has_scales() ? std::nullopt : std::optional(a.k.code_type());
  });
  rows.add(Setting::choice("kv_scale", kKvScaleNames, "none"))
      .member(&S::scale)
      .read(scale_scope)
      .shown(" by ");
  rows.add(Setting::choice("layout", {"NHD", "HND"}))
      .member(&S::layout)
      .read([](const A& a) {
        const Layout layout = a.form().layout == KvLayout::hnd ? Layout::heads_first : Layout::tokens_first;
        return a.form().has_stripes() ? std::nullopt : std::optional(layout);
      })
      .weights({{"NHD", 1}, {"HND", 1}})
      .shrinks_to("NHD");
  rows.add(Setting::integer("kv_heads", 1, limits::kHeads))
      .member(&S::kv_heads)
      .read([](const A& a) { return a.k.heads(); })
      .sizes([](Draw& d, const DrawContext& context) {
        return d.log_between(1, context.size == Size::full ? 64 : 8);
      });
  rows.add(Setting::integer("head_dim", 1, limits::kHeadDim))
      .classes(size_classes::kHeadDim)
      .tile(size_classes::kChannelTile)
      .read([](const A& a) { return a.k.width(); });
  rows.add(Setting::integer("head_dim_v", 1, limits::kHeadDim))
      .classes(size_classes::kHeadDim)
      .read([](const A& a) { return a.v.width(); });
  rows.add(Setting::flag("unequal_head_dims")).read([](const A& a) { return a.k.width() != a.v.width(); });
  rows.add_part(KvFormSpec::settings(), &S::form, [](const A& a) { return a.k.cache; });
  return rows;
}

KvCacheSpec KvCacheSpec::draw(Draw& d, const DrawContext& context) {
  KvCacheSpec s;
  s.form = KvFormSpec::draw(d, context);
  s.values = BlockValues::draw(d, false);
  if (s.form.has_scales()) {
    d.leave_out("kv_dtype");
  } else {
    s.fp8 = draw_cache_type(d, s.values.dtype, 0);
  }
  settings_of<KvCacheSpec>().draw(s, d, context);
  if (s.form.has_stripes()) d.leave_out("layout");
  const bool takes_scale = s.fp8 || s.form.format == KvFormat::nvfp4;
  Draw::Weighted scales{{"none", 1}};
  if (takes_scale) scales.emplace_back("tensor", 2);
  if (takes_scale && s.kv_heads > 1) scales.emplace_back("head", 4);
  s.scale = enum_named<Scale>("kv_scale", d.choice("kv_scale", scales), kKvScaleNames);
  s.draw_head_dims(d);
  s.slots =
      SlotSpec::draw(d, context, s.kv_heads * (s.head_dim + s.head_dim_v), s.form.page_unit(s.code_type()));
  s.placement = PlacementSpec::draw(d, context);
  return s;
}

void KvCacheSpec::draw_head_dims(Draw& d) {
  const int64_t key_unit = form.head_unit(KvPart::keys, code_type());
  const int64_t value_unit = form.head_unit(KvPart::values, code_type());
  const auto size = [&](int64_t unit) {
    return round_up(d.chance(0.4) ? 8 * d.log_between(1, 32) : d.one_of({64, 128, 128, 192, 256}), unit);
  };
  head_dim = d.integer("head_dim", [&] { return size(key_unit); });
  const bool unequal = d.flag("unequal_head_dims", 0.3);
  head_dim_v =
      d.integer("head_dim_v", [&] { return unequal ? size(value_unit) : round_up(head_dim, value_unit); });
  d.require("unequal_head_dims", head_dim != head_dim_v);
  if (head_dim % key_unit != 0) d.rule_out("head_dim");
  if (head_dim_v % value_unit != 0) d.rule_out("head_dim_v");
}

bool KvCacheSpec::fits_form() const {
  return slots.page_size % form.page_unit(code_type()) == 0 &&
         head_dim % form.head_unit(KvPart::keys, code_type()) == 0 &&
         head_dim_v % form.head_unit(KvPart::values, code_type()) == 0;
}

std::vector<KvCacheSpec> KvCacheSpec::shrinks() const {
  using S = KvCacheSpec;
  Shrinks<S> shrinks(*this);
  shrinks.part(&S::slots);
  shrinks.part(&S::form);
  shrinks.lower(&S::kv_heads, 1);
  for (const int64_t size : {8, 64}) {
    if (size < std::max(head_dim, head_dim_v))
      shrinks.change([&](S& s) { s.head_dim = s.head_dim_v = size; });
  }
  for (const auto size : {&S::head_dim, &S::head_dim_v}) {
    shrinks.lower_to(size, {8, 16});
    if (form != KvFormSpec{}) shrinks.lower_to(size, {32, 64});
  }
  shrinks.set(&S::fp8, std::nullopt);
  settings_of<S>().shrink(shrinks);
  if (scale == Scale::head) shrinks.set(&S::scale, Scale::tensor);
  shrinks.part(&S::values);
  shrinks.part(&S::placement);
  std::vector<S> smaller = shrinks.take();
  std::erase_if(smaller, [](const S& s) { return !s.fits_form(); });
  return smaller;
}

Case KvCacheSpec::build(const Contract& contract) const {
  Case c = slots.start_case(form.params(layout == Layout::heads_first, contract));
  add_part(c, KvPart::keys, contract);
  add_part(c, KvPart::values, contract);
  return c;
}

void KvCacheSpec::add_part(Case& c, KvPart part, const Contract& contract) const {
  const std::string name = part == KvPart::keys ? "k" : "v";
  const KeyedRandom random = KeyedRandom(slots.seed)(name);
  const KvForm stored = form.form(layout == Layout::heads_first);
  const Shape sizes{slots.pages(), slots.page_size, kv_heads, part == KvPart::keys ? head_dim : head_dim_v};
  const auto add_cache = [&](const std::string& cache, DType type, const Shape& shape) {
    slots.fill_cache(c.inputs[cache] = Tensor::zeros(type, shape), placement.poison_for(cache, contract));
  };
  add_cache(name + "_cache", code_type(), stored.cache_shape(part, code_type(), sizes));
  if (stored.has_scales()) add_cache(name + "_scale_cache", form.scale_type, stored.scale_shape(sizes));

  const bool scaled = (fp8 || stored.format == KvFormat::nvfp4) && scale != Scale::none;
  const Tensor scales = given_scales(values, scale == Scale::head ? kv_heads : 1, random("scale"));
  if (scaled) c.inputs[name + "_scale"] = scales;
  const auto fill = [&](std::span<double> row, int64_t token, int64_t head) {
    const double given = scaled ? scales.real(head % scales.numel()) : 1;
    const KeyedRandom own = random[token][head];
    if (!stored.has_scales()) return values.fill(row, code_type(), given, own);
    const BlockScaling rule =
        scaling_of(stored.format, code_type(), form.scale_type, static_cast<float>(given));
    fill_blocks(row, with_scale_edges(values, own("family")), rule, own);
  };
  c.inputs[name] = slots.rows(values.dtype, {kv_heads, sizes[3]}, placement.poison_for(name, contract), fill);
}

SettingRows<MlaCacheSpec, WriteMlaCacheArgs> MlaCacheSpec::settings() {
  using S = MlaCacheSpec;
  using A = WriteMlaCacheArgs;
  SettingRows<S, A> rows;
  rows.add_part(BlockValues::settings(), &S::values, &A::latent);
  rows.add_part(SlotSpec::settings(), &S::slots, [](const A& a) { return slots_of(a); });
  Names types = names_of(kInputTypes);
  types.emplace_back("packed");
  rows.add(Setting::choice("kv_dtype", types)).read([](const A& a) { return cache_type_of(a.kv_cache); });
  rows.add(Setting::flag("kv_scale")).member(&S::scaled).input().shown();
  rows.add(Setting::flag("pow2_scale"))
      .member(&S::pow2_scale)
      .read([](const A& a) { return a.scaling.pow2 && a.format == CacheFormat::v32; })
      .shown();
  rows.add(Setting::integer("latent_dim", 1, limits::kHeadDim)).classes({65, 129, 512}).read([](const A& a) {
    return a.entry().latent_dim;
  });
  rows.add(Setting::integer("rope_dim", 0, limits::kHeadDim)).classes({1, 64}).read([](const A& a) {
    return a.entry().rope_dim;
  });
  rows.add(Setting::opt_in(Setting::choice("cache_format", kCacheFormatNames, "v32"), "v32"))
      .member(&S::format)
      .read(&A::format)
      .shown();
  return rows;
}

MlaCacheSpec MlaCacheSpec::draw(Draw& d, const DrawContext& context) {
  MlaCacheSpec s;
  const Draw::Weighted formats{{"v32", 6}, {"v4", 1}, {"v41", 1}, {"v41_fp4", 1}};
  s.format = enum_named<CacheFormat>("cache_format", d.choice("cache_format", formats), kCacheFormatNames);
  const bool is_v32 = s.format == CacheFormat::v32;
  s.values = BlockValues::draw(d, true);
  s.narrow = is_v32 ? draw_cache_type(d, s.values.dtype, 6) : DType::u8;
  const bool packed = s.narrow == DType::u8;
  if (!packed && s.values.family > BlockFamily::wide) d.rule_out("family");  // no block has its own scale
  s.scaled = d.flag_if(s.narrow && !packed, "kv_scale", 0.8);
  s.pow2_scale = d.flag_if(packed && is_v32, "pow2_scale", 0.5);
  if (is_v32) {
    const bool real = d.chance(0.5);
    s.latent_dim = d.integer("latent_dim", [&] {
      return real ? 512 : packed ? 128 * d.between(1, 5) : 8 * d.log_between(1, 70);
    });
    if (packed && s.latent_dim % PackedEntry::kBlock != 0) d.rule_out("latent_dim");
    s.rope_dim = d.integer("rope_dim", [&] { return real ? 64 : 8 * (d.log_between(1, 20) - 1); });
  } else {
    d.require("kv_dtype", "packed");
    d.require("latent_dim", s.latent_dim = PackedEntry::kV4Numbers);
    d.require("rope_dim", s.rope_dim = 0);
  }
  s.slots = SlotSpec::draw(d, context, s.latent_dim + s.rope_dim);
  s.placement = PlacementSpec::draw(d, context);
  return s;
}

std::vector<MlaCacheSpec> MlaCacheSpec::shrinks() const {
  using S = MlaCacheSpec;
  Shrinks<S> shrinks(*this);
  shrinks.part(&S::slots);
  const bool is_v32 = format == CacheFormat::v32;
  if (is_v32) shrinks.lower_to(&S::latent_dim, {narrow == DType::u8 ? 128 : 8, 256});
  shrinks.lower_to(&S::rope_dim, {0, 8});
  settings_of<S>().shrink(shrinks);
  if (is_v32 && !scaled && !pow2_scale && values.family <= BlockFamily::wide)
    shrinks.set(&S::narrow, std::nullopt);
  shrinks.part(&S::values);
  shrinks.part(&S::placement);
  return shrinks.take();
}

Case MlaCacheSpec::build(const Contract& contract) const {
  const KeyedRandom random(slots.seed);
  const DType type = narrow.value_or(values.dtype);
  const bool packed = type == DType::u8;
  Case c = slots.start_case({{"pow2_scale", pow2_scale}});
  if (format != CacheFormat::v32) c.params["cache_format"] = name_of(format);
  const PackedEntry entry{latent_dim, rope_dim, format};
  if (scaled) c.inputs["kv_scale"] = given_scales(values, 1, random("scale"));
  const double scale = scaled ? c.inputs["kv_scale"].real(0) : 1;
  for (const std::string name : {"latent", "k_rope"}) {
    const auto fill = [&](std::span<double> row, int64_t token, int64_t /*head*/) {
      if (!packed || name == "k_rope") return values.fill(row, type, scale, random(name)[token]);
      fill_blocks(row.first(entry.coded()), values, scaling_of(format, pow2_scale), random(name)[token]);
      values.fill(row.subspan(entry.coded()), type, scale, random("tail")[token]);
    };
    c.inputs[name] = slots.rows(values.dtype, {name == "latent" ? latent_dim : rope_dim},
                                placement.poison_for(name, contract), fill);
  }
  const int64_t width = packed ? entry.bytes() : latent_dim + rope_dim;
  slots.fill_cache(c.inputs["kv_cache"] = Tensor::zeros(type, {slots.pages(), slots.page_size, width}),
                   placement.poison_for("kv_cache", contract));
  return c;
}

}  // namespace attncheck
