#include "harness/ops/indexer/quantize.h"

#include "core/limits.h"
#include "harness/generate/block_values.h"
#include "harness/generate/generator.h"
#include "harness/judge/code_verdict.h"
#include "harness/judge/element_verdict.h"
#include "harness/ops/cache/slot_spec.h"
#include "reference/indexer/quantize.h"

namespace attncheck {
namespace {

// The parameters `format` and `pow2_scale`.
struct ScalingSpec {
  DType format = DType::e4m3fn;
  bool pow2 = false;

  bool operator==(const ScalingSpec&) const = default;

  static Settings settings(Settings others) {
    others.insert(others.end(),
                  {Setting::choice("format", {"e4m3fn", "e4m3fnuz"}), Setting::flag("pow2_scale")});
    return others;
  }
  static ScalingSpec draw(Draw& d) {
    return {dtype_named(d.choice("format", {{"e4m3fn", 3}, {"e4m3fnuz", 2}})), d.flag("pow2_scale", 0.45)};
  }
  BlockScaling rule() const { return BlockScaling::of_indexer(format, pow2); }
  Params params() const { return {{"format", name_of(format)}, {"pow2_scale", pow2}}; }
};

// The steps that follow those of the sizes.
template <class Spec>
void shrink_quantized(Shrinks<Spec>& shrinks, const Spec& spec) {
  shrinks.change([](Spec& s) { s.scaling.pow2 = false; });
  shrinks.change([](Spec& s) { s.scaling.format = DType::e4m3fn; });
  shrink_values(shrinks, spec);
}

// Adds what both operations say of their types.
CaseInfo with_types(CaseInfo info, DType dtype, const BlockScaling& rule) {
  info.setting_values.insert(
      info.setting_values.end(),
      {{"dtype", name_of(dtype)}, {"format", name_of(rule.format)}, {"pow2_scale", rule.pow2}});
  info.summary +=
      fmt::format("; {} to {}{}", name_of(dtype), name_of(rule.format), rule.pow2 ? "; pow2_scale" : "");
  return info;
}

QuantizeArgs quantize_args(const Case& c) { return QuantizeArgs::read(c.inputs, c.params); }
WriteIndexCacheArgs cache_args(const Case& c) { return WriteIndexCacheArgs::read(c.inputs, c.params); }

CaseInfo validate_quantize(const Case& c, const Contract& /*contract*/) {
  const QuantizeArgs a = quantize_args(c);
  a.check_values();
  return with_types(
      {a.params,
       a.outputs(),
       {{"tokens", a.tokens()}, {"block", a.block}, {"blocks", a.blocks()}},
       {"x", "codes"},
       fmt::format("{}; {} of {}", count_of(a.tokens(), "token"), count_of(a.blocks(), "block"), a.block)},
      a.x.dtype, a.scaling);
}

CaseInfo validate_cache(const Case& c, const Contract& /*contract*/) {
  const WriteIndexCacheArgs a = cache_args(c);
  a.check_values();
  const int64_t page_size = a.cache.page_size;
  SettingValues setting_values = SlotSpec::setting_values_of(a.mapping, a.k.shape[0], page_size);
  setting_values.emplace_back("head_dim", a.cache.head_dim);
  const std::string summary = fmt::format(
      "{}; keys of {}", SlotSpec::summary_of(a.mapping, a.k.shape[0], page_size), a.cache.head_dim);
  return with_types(
      {a.params, a.outputs(), setting_values, {"k"}, summary, {"cache"}, {}, {"slot_mapping"}, page_size},
      a.k.dtype, a.scaling);
}

struct QuantizeSpec {
  uint64_t seed = 0;
  int64_t tokens = 1;
  int64_t block = 128;
  int64_t blocks = 1;
  ScalingSpec scaling;
  BlockValues values;
  PlacementSpec placement;

  bool operator==(const QuantizeSpec&) const = default;

  static QuantizeSpec draw(Draw& d, const DrawContext& context) {
    const bool real = context.index % 25 == 3;  // a model's hidden size, by blocks or by tokens
    QuantizeSpec s;
    s.seed = d.bits();
    s.block = d.integer("block", [&] {
      if (real) return d.one_of({128, 128, 7168});
      return d.chance(0.5) ? 128 : d.chance(0.5) ? 8 * d.between(1, 70) : d.one_of({32, 64, 256, 512});
    });
    s.blocks = d.integer("blocks", [&] { return real ? ceil_div(7168, s.block) : d.log_between(1, 9); });
    if (s.block * s.blocks > kWidestRow) d.rule_out("blocks");
    const int64_t most = 2 + (context.size == Size::full ? 8'000'000 : 40'000) / (s.block * s.blocks);
    s.tokens = d.integer("tokens", [&] {
      return context.index % 100 == 50 ? 0 : d.log_between(1, std::min<int64_t>(most, 8192));
    });
    s.scaling = ScalingSpec::draw(d);
    s.values = BlockValues::draw(d, true);
    s.placement = PlacementSpec::draw(d, context);
    return s;
  }

  std::vector<QuantizeSpec> shrinks() const {
    Shrinks<QuantizeSpec> shrinks(*this);
    for (const auto size : {&QuantizeSpec::tokens, &QuantizeSpec::blocks}) shrinks.lower(size, 1);
    shrinks.lower_to(&QuantizeSpec::block, {8, 32, 128});
    shrink_quantized(shrinks, *this);
    return shrinks.take();
  }

  Case build(const Contract& contract) const {
    const Tensor x = Tensor::zeros(values.dtype, {tokens, blocks, block});
    std::vector<double> row(block);
    for (int64_t t = 0; t < tokens; ++t) {
      for (int64_t b = 0; b < blocks; ++b) {
        values.fill(row, scaling.rule(), KeyedRandom(seed)[t][b]);
        x.write_row(x.at(t, b), row.data());
      }
    }
    Case c{"quantize", scaling.params(), {{"x", x.reshaped({tokens, blocks * block})}}};
    c.params["block"] = block;
    placement.apply(c, validate_quantize(c, contract), {{}, {{"x"}, {"codes", "scales"}}}, contract);
    return c;
  }

  SettingValues setting_values() const { return values.setting_values(placement); }
};

struct IndexCacheSpec {
  int64_t head_dim = 128;
  SlotSpec slots;
  ScalingSpec scaling;
  BlockValues values;
  PlacementSpec placement;

  bool operator==(const IndexCacheSpec&) const = default;

  static IndexCacheSpec draw(Draw& d, const DrawContext& context) {
    const int64_t head_dim =
        d.integer("head_dim", [&] { return d.chance(0.6) ? 128 : 8 * d.log_between(1, 40); });
    return {head_dim, SlotSpec::draw(d, context, head_dim), ScalingSpec::draw(d), BlockValues::draw(d, true),
            PlacementSpec::draw(d, context)};
  }

  std::vector<IndexCacheSpec> shrinks() const {
    Shrinks<IndexCacheSpec> shrinks(*this);
    for (const SlotSpec& simpler : slots.shrinks()) shrinks.set(&IndexCacheSpec::slots, simpler);
    shrinks.lower_to(&IndexCacheSpec::head_dim, {8, 32, 128});
    shrink_quantized(shrinks, *this);
    return shrinks.take();
  }

  Case build(const Contract& contract) const {
    const Tensor k = slots.rows(values.dtype, {head_dim}, placement.poison_for("k", contract),
                                [&](std::span<double> row, int64_t token, int64_t /*head*/) {
                                  values.fill(row, scaling.rule(), KeyedRandom(slots.seed)[token]);
                                });
    const Tensor cache =
        Tensor::zeros(DType::u8, {slots.pages(), slots.page_size * (head_dim + IndexCache::kScaleBytes)});
    slots.fill_cache(cache, placement.poison_for("cache", contract));
    Case c{"write_index_cache",
           scaling.params(),
           {{"k", k}, {"slot_mapping", slots.slot_mapping()}, {"cache", cache}}};
    placement.apply(c, validate_cache(c, contract), {{}, {{"cache"}, {"k"}}}, contract);
    return c;
  }

  SettingValues setting_values() const { return values.setting_values(placement); }
};

// `codes` has contiguous rows.
Verdict judge_quantized(const QuantizeArgs& a, const Tensor& codes, const Tensor& scales,
                        const Contract& contract) {
  for (int64_t t = 0; t < a.tokens(); ++t) {
    const std::vector<double> row = reference::row_of(a.x, a.x.at(t));
    for (int64_t b = 0; b < a.blocks(); ++b) {
      const Verdict verdict = judge_block(std::span(row).subspan(b * a.block, a.block), a.scaling,
                                          codes.at(t, b * a.block), scales.at(t, b), contract);
      if (verdict.failed()) return located(fmt::format("row {}, block {}", t, b), verdict);
    }
  }
  return a.tokens() > 0 ? Verdict{} : judge_exact({}, {});
}

Verdict judge_index_cache(const WriteIndexCacheArgs& a, const Tensor& after, const Contract& contract) {
  const IndexCache cache = a.cache.in(after.compact());
  for (const SlotMapping::Store& store : a.mapping.stores()) {
    const Verdict verdict = judge_block(reference::row_of(a.k, a.k.at(store.token)), a.scaling,
                                        cache.codes_at(store.slot), cache.scale_at(store.slot), contract);
    if (verdict.failed()) return located(place_of("cache", cache.page_size, store, "k"), verdict);
  }
  return both(judge_other_slots("a code of cache", a.cache.code_bytes(), cache.code_bytes(), a.mapping),
              judge_other_slots("a scale of cache", a.cache.scale_bytes(), cache.scale_bytes(), a.mapping));
}

}  // namespace

Operation quantize_operation() {
  Settings settings = ScalingSpec::settings(BlockValues::settings(true));
  settings.insert(settings.end(),
                  {Setting::integer("tokens", 0, limits::kTokens), Setting::integer("block", 1, kWidestRow),
                   Setting::integer("blocks", 1, kWidestRow)});
  return {.name = "quantize",
          .schema = {.settings = with_placement_settings(settings, {"once", "twice"}),
                     .inputs = {"x"},
                     .fields = {"scaling"}},
          .outputs = [](const Case& c, const Contract&) { return quantize_args(c).outputs(); },
          .validate = validate_quantize,
          .reference = [](const Case& c) { return reference::quantize(quantize_args(c)); },
          .judge =
              [](const Case& c, const Contract& contract, const Tensors& actual) {
                return judge_quantized(quantize_args(c), actual.at("codes").compact(), actual.at("scales"),
                                       contract);
              },
          .generator = generator_of<QuantizeSpec>};
}

Operation write_index_cache_operation() {
  return {.name = "write_index_cache",
          .schema = {.settings = SlotSpec::settings(ScalingSpec::settings(BlockValues::settings(true)),
                                                    {Setting::integer("head_dim", 1, limits::kHeadDim)}),
                     .inputs = {"k", "slot_mapping", "cache"},
                     .fields = {"scaling"}},
          .outputs = [](const Case& c, const Contract&) { return cache_args(c).outputs(); },
          .validate = validate_cache,
          .reference =
              [](const Case& c) { return Tensors{{"cache", reference::write_index_cache(cache_args(c))}}; },
          .judge =
              [](const Case& c, const Contract& contract, const Tensors& actual) {
                return judge_index_cache(cache_args(c), actual.at("cache"), contract);
              },
          .generator = generator_of<IndexCacheSpec>};
}

}  // namespace attncheck
