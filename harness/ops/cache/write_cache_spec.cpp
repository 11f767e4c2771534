#include "harness/ops/cache/write_cache_spec.h"

#include "core/cache/packed_entry.h"
#include "core/limits.h"

namespace attncheck {
namespace {

using KvScale = KvCacheSpec::Scale;
const Names kKvScaleNames{"none", "tensor", "head"};
const Names kKvLayoutNames{"NHD", "HND"};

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
    return a.k.cache.dtype;
  });
  rows.add(Setting::choice("kv_scale", kKvScaleNames, "none"))
      .member(&S::scale)
      .read(scale_scope)
      .shown(" by ");
  rows.add(Setting::choice("layout", kKvLayoutNames))
      .member(&S::layout)
      .read([](const A& a) { return a.heads_first ? Layout::heads_first : Layout::tokens_first; })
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
  return rows;
}

KvCacheSpec KvCacheSpec::draw(Draw& d, const DrawContext& context) {
  KvCacheSpec s;
  s.values = BlockValues::draw(d, false);
  s.fp8 = draw_cache_type(d, s.values.dtype, 0);
  settings_of<KvCacheSpec>().draw(s, d, context);
  Draw::Weighted scales{{"none", 1}};
  if (s.fp8) scales.emplace_back("tensor", 2);
  if (s.fp8 && s.kv_heads > 1) scales.emplace_back("head", 4);
  s.scale = enum_named<Scale>("kv_scale", d.choice("kv_scale", scales), kKvScaleNames);
  const auto size = [&] {
    return d.chance(0.4) ? 8 * d.log_between(1, 32) : d.one_of({64, 128, 128, 192, 256});
  };
  s.head_dim = d.integer("head_dim", size);
  const bool unequal = d.flag("unequal_head_dims", 0.3);
  s.head_dim_v = d.integer("head_dim_v", [&] { return unequal ? size() : s.head_dim; });
  d.require("unequal_head_dims", s.head_dim != s.head_dim_v);
  s.slots = SlotSpec::draw(d, context, s.kv_heads * (s.head_dim + s.head_dim_v));
  s.placement = PlacementSpec::draw(d, context);
  return s;
}

std::vector<KvCacheSpec> KvCacheSpec::shrinks() const {
  using S = KvCacheSpec;
  Shrinks<S> shrinks(*this);
  shrinks.part(&S::slots);
  shrinks.lower(&S::kv_heads, 1);
  for (const int64_t size : {8, 64}) {
    if (size < std::max(head_dim, head_dim_v))
      shrinks.change([&](S& s) { s.head_dim = s.head_dim_v = size; });
  }
  for (const auto size : {&S::head_dim, &S::head_dim_v}) shrinks.lower_to(size, {8, 16});
  shrinks.set(&S::fp8, std::nullopt);
  settings_of<S>().shrink(shrinks);
  if (scale == Scale::head) shrinks.set(&S::scale, Scale::tensor);
  shrinks.part(&S::values);
  shrinks.part(&S::placement);
  return shrinks.take();
}

Case KvCacheSpec::build(const Contract& contract) const {
  Case c = slots.start_case({{"layout", kKvLayoutNames[static_cast<size_t>(layout)]}});
  const DType type = fp8.value_or(values.dtype);
  for (const std::string name : {"k", "v"}) {
    const KeyedRandom random = KeyedRandom(slots.seed)(name);
    const int64_t width = name == "k" ? head_dim : head_dim_v;
    const bool scaled = fp8 && scale != Scale::none;
    const Tensor scales = given_scales(values, scale == Scale::head ? kv_heads : 1, random("scale"));
    if (scaled) c.inputs[name + "_scale"] = scales;
    c.inputs[name] = slots.rows(values.dtype, {kv_heads, width}, placement.poison_for(name, contract),
                                [&](std::span<double> row, int64_t token, int64_t head) {
                                  values.fill(row, type, scaled ? scales.real(head % scales.numel()) : 1,
                                              random[token][head]);
                                });
    Shape shape{slots.pages(), slots.page_size, kv_heads, width};
    if (layout == Layout::heads_first) std::swap(shape[1], shape[2]);
    slots.fill_cache(c.inputs[name + "_cache"] = Tensor::zeros(type, shape),
                     placement.poison_for(name + "_cache", contract));
  }
  return c;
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
      .read([](const A& a) { return a.scaling.pow2; })
      .shown();
  rows.add(Setting::integer("latent_dim", 1, limits::kHeadDim)).classes({65, 129, 512}).read([](const A& a) {
    return a.entry().latent_dim;
  });
  rows.add(Setting::integer("rope_dim", 0, limits::kHeadDim)).classes({1, 64}).read([](const A& a) {
    return a.entry().rope_dim;
  });
  return rows;
}

MlaCacheSpec MlaCacheSpec::draw(Draw& d, const DrawContext& context) {
  MlaCacheSpec s;
  s.values = BlockValues::draw(d, true);
  s.narrow = draw_cache_type(d, s.values.dtype, 6);
  const bool packed = s.narrow == DType::u8;
  if (!packed && s.values.family > BlockFamily::wide) d.rule_out("family");  // no block has its own scale
  s.scaled = d.flag_if(s.narrow && !packed, "kv_scale", 0.8);
  s.pow2_scale = d.flag_if(packed, "pow2_scale", 0.5);
  const bool real = d.chance(0.5);
  s.latent_dim = d.integer("latent_dim", [&] {
    return real ? 512 : packed ? 128 * d.between(1, 5) : 8 * d.log_between(1, 70);
  });
  if (packed && s.latent_dim % PackedEntry::kBlock != 0) d.rule_out("latent_dim");
  s.rope_dim = d.integer("rope_dim", [&] { return real ? 64 : 8 * (d.log_between(1, 20) - 1); });
  s.slots = SlotSpec::draw(d, context, s.latent_dim + s.rope_dim);
  s.placement = PlacementSpec::draw(d, context);
  return s;
}

std::vector<MlaCacheSpec> MlaCacheSpec::shrinks() const {
  using S = MlaCacheSpec;
  Shrinks<S> shrinks(*this);
  shrinks.part(&S::slots);
  shrinks.lower_to(&S::latent_dim, {narrow == DType::u8 ? 128 : 8, 256});
  shrinks.lower_to(&S::rope_dim, {0, 8});
  settings_of<S>().shrink(shrinks);
  if (!scaled && !pow2_scale && values.family <= BlockFamily::wide) shrinks.set(&S::narrow, std::nullopt);
  shrinks.part(&S::values);
  shrinks.part(&S::placement);
  return shrinks.take();
}

Case MlaCacheSpec::build(const Contract& contract) const {
  const KeyedRandom random(slots.seed);
  const DType type = narrow.value_or(values.dtype);
  const bool packed = type == DType::u8;
  Case c = slots.start_case({{"pow2_scale", pow2_scale}});
  if (scaled) c.inputs["kv_scale"] = given_scales(values, 1, random("scale"));
  const double scale = scaled ? c.inputs["kv_scale"].real(0) : 1;
  for (const std::string name : {"latent", "k_rope"}) {
    const auto fill = [&](std::span<double> row, int64_t token, int64_t /*head*/) {
      if (!packed || name == "k_rope") return values.fill(row, type, scale, random(name)[token]);
      for (int64_t first = 0; first < latent_dim; first += PackedEntry::kBlock)
        values.fill(row.subspan(first, PackedEntry::kBlock), BlockScaling::of_packed_entry(pow2_scale),
                    random(name)[token][first]);
    };
    c.inputs[name] = slots.rows(values.dtype, {name == "latent" ? latent_dim : rope_dim},
                                placement.poison_for(name, contract), fill);
  }
  const int64_t width = packed ? PackedEntry{latent_dim, rope_dim}.bytes() : latent_dim + rope_dim;
  slots.fill_cache(c.inputs["kv_cache"] = Tensor::zeros(type, {slots.pages(), slots.page_size, width}),
                   placement.poison_for("kv_cache", contract));
  return c;
}

}  // namespace attncheck
