#include "reference/indexer/quantize.h"
#include "core/limits.h"
#include "harness/generate/block_values.h"
#include "harness/generate/schedule.h"
#include "harness/judge/code_verdict.h"
#include "harness/ops/cache/reserved_slot.h"
#include "harness/ops/cache/slot_spec.h"
#include "harness/ops/define.h"
#include "harness/ops/indexer/index_forms.h"

namespace attncheck {
namespace {

// The parameters `format` and `pow2_scale`. MXFP4 is a setting of its own, which a contract has to name.
struct ScalingSpec {
  DType format = DType::e4m3fn;
  bool pow2 = false;
  bool mxfp4 = false;

  bool operator==(const ScalingSpec&) const = default;

  static SettingRows<ScalingSpec, BlockScaling> settings() {
    using S = ScalingSpec;
    SettingRows<S, BlockScaling> rows;
    rows.add(Setting::choice("format", {"e4m3fn", "e4m3fnuz"}))
        .member(&S::format)
        .read([](const BlockScaling& a) { return is_mxfp4(a) ? std::nullopt : std::optional(a.format); })
        .weights({{"e4m3fn", 3}, {"e4m3fnuz", 2}})
        .shrinks_to("e4m3fn");
    rows.add(Setting::flag("pow2_scale"))
        .member(&S::pow2)
        .read([](const BlockScaling& a) { return is_mxfp4(a) ? std::nullopt : std::optional(a.pow2); })
        .chance(0.45)
        .shown();
    rows.add(mxfp4_setting()).member(&S::mxfp4).read(is_mxfp4);
    return rows;
  }

  // `mxfp4` is drawn before the sizes, which depend on it.
  static ScalingSpec draw(Draw& d, const DrawContext& context, bool mxfp4) {
    ScalingSpec s{.mxfp4 = mxfp4};
    if (mxfp4) {
      for (const char* name : {"format", "pow2_scale"}) d.leave_out(name);
    } else {
      settings_of<ScalingSpec>().draw(s, d, context);
    }
    return s;
  }

  std::vector<ScalingSpec> shrinks() const {
    Shrinks<ScalingSpec> shrinks(*this);
    settings_of<ScalingSpec>().shrink(shrinks);
    return shrinks.take();
  }

  BlockScaling rule() const {
    return mxfp4 ? BlockScaling::of_mxfp4() : BlockScaling::of_indexer(format, pow2);
  }
  Params params() const {
    return mxfp4 ? Params{{"format", std::string("mxfp4")}}
                 : Params{{"format", name_of(format)}, {"pow2_scale", pow2}};
  }
};

std::string format_name(const BlockScaling& scaling) {
  return is_mxfp4(scaling) ? "mxfp4" : name_of(scaling.format);
}

// The steps that follow those of the sizes.
template <class Spec>
void shrink_quantized(Shrinks<Spec>& shrinks) {
  shrinks.part(&Spec::scaling);
  shrinks.part(&Spec::values);
  shrinks.part(&Spec::placement);
}

SlotArgs slots_of(const WriteIndexCacheArgs& a) { return {a.mapping, a.k.shape[0], a.cache.page_size}; }

struct QuantizeSpec {
  uint64_t seed = 0;
  int64_t tokens = 1;
  int64_t block = 128;
  int64_t blocks = 1;
  ScalingSpec scaling;
  BlockValues values;
  PlacementSpec placement;

  bool operator==(const QuantizeSpec&) const = default;

  static SettingRows<QuantizeSpec, QuantizeArgs> settings() {
    using S = QuantizeSpec;
    using A = QuantizeArgs;
    SettingRows<S, A> rows;
    rows.add_part(BlockValues::settings(), &S::values, &A::x);
    rows.add_part(ScalingSpec::settings(), &S::scaling, &A::scaling);
    rows.add(Setting::integer("tokens", 0, limits::kTokens)).classes(size_classes::kTokens).read(&A::tokens);
    rows.add(Setting::integer("block", 1, kWidestRow)).read(&A::block);
    rows.add(Setting::integer("blocks", 1, kWidestRow)).read(&A::blocks);
    return rows;
  }

  static QuantizeSpec draw(Draw& d, const DrawContext& context) {
    const bool real = is_due(context, 25, 3);  // a model's hidden size, by blocks or by tokens
    QuantizeSpec s;
    s.seed = d.bits();
    const bool mxfp4 = d.flag("mxfp4", 0.3);
    s.block = d.integer("block", [&] {
      if (mxfp4) return kMxfp4Block;
      if (real) return d.one_of({128, 128, 7168});
      return d.chance(0.5) ? 128 : d.chance(0.5) ? 8 * d.between(1, 70) : d.one_of({32, 64, 256, 512});
    });
    if (mxfp4 && s.block != kMxfp4Block) d.rule_out("block");
    s.blocks = d.integer("blocks", [&] { return real ? ceil_div(7168, s.block) : d.log_between(1, 9); });
    if (s.block * s.blocks > kWidestRow) d.rule_out("blocks");
    const int64_t most = 2 + (context.size == Size::full ? 8'000'000 : 40'000) / (s.block * s.blocks);
    s.tokens = d.integer("tokens", [&] {
      return is_empty_case(context) ? 0 : d.log_between(1, std::min<int64_t>(most, 8192));
    });
    s.scaling = ScalingSpec::draw(d, context, mxfp4);
    s.values = BlockValues::draw(d, true);
    s.placement = PlacementSpec::draw(d, context);
    return s;
  }

  std::vector<QuantizeSpec> shrinks() const {
    Shrinks<QuantizeSpec> shrinks(*this);
    for (const auto size : {&QuantizeSpec::tokens, &QuantizeSpec::blocks}) shrinks.lower(size, 1);
    if (!scaling.mxfp4) shrinks.lower_to(&QuantizeSpec::block, {8, 32, 128});
    shrink_quantized(shrinks);
    return shrinks.take();
  }

  Case build(const Contract& /*contract*/) const {
    const Tensor x = Tensor::zeros(values.dtype, {tokens, blocks, block});
    std::vector<double> row(block);
    for (int64_t t = 0; t < tokens; ++t) {
      for (int64_t b = 0; b < blocks; ++b) {
        values.fill(row, scaling.rule(), KeyedRandom(seed)[t][b]);
        x.write_row(x.at(t, b), row.data());
      }
    }
    Case c{.params = scaling.params(), .inputs = {{"x", x.reshaped({tokens, blocks * block})}}};
    c.params["block"] = block;
    return c;
  }
};

struct IndexCacheSpec {
  int64_t head_dim = 128;
  SlotSpec slots;
  ScalingSpec scaling;
  BlockValues values;
  PlacementSpec placement;
  IndexLayout layout = IndexLayout::plain;

  bool operator==(const IndexCacheSpec&) const = default;

  IndexForm form() const { return index_form(scaling.mxfp4, layout); }

  static SettingRows<IndexCacheSpec, WriteIndexCacheArgs> settings() {
    using S = IndexCacheSpec;
    using A = WriteIndexCacheArgs;
    SettingRows<S, A> rows;
    rows.add_part(BlockValues::settings(), &S::values, &A::k);
    rows.add_part(ScalingSpec::settings(), &S::scaling, &A::scaling);
    rows.add_part(SlotSpec::settings(), &S::slots, slots_of);
    rows.add(Setting::integer("head_dim", 1, limits::kHeadDim))
        .classes(size_classes::kHeadDim)
        .tile(size_classes::kChannelTile)
        .read([](const A& a) { return a.cache.head_dim; });
    rows.add(index_layout_setting())
        .member(&S::layout)
        .read([](const A& a) { return layout_of(a.cache.form); })
        .shown();
    return rows;
  }

  static IndexCacheSpec draw(Draw& d, const DrawContext& context) {
    const bool mxfp4 = d.flag("mxfp4", 0.2);
    const IndexLayout layout = draw_index_layout(d, mxfp4 ? 0 : 0.35);
    if (mxfp4 && layout != IndexLayout::plain) d.rule_out("layout");
    const int64_t unit = head_unit(index_form(mxfp4, layout));
    const int64_t head_dim =
        d.integer("head_dim", [&] { return d.chance(0.6) ? 128 : round_up(8 * d.log_between(1, 40), unit); });
    const IndexCacheSpec s{head_dim,
                           SlotSpec::draw(d, context, head_dim),
                           ScalingSpec::draw(d, context, mxfp4),
                           BlockValues::draw(d, true),
                           PlacementSpec::draw(d, context),
                           layout};
    if (const char* size = size_against(s.form(), head_dim, s.slots.page_size)) d.rule_out(size);
    return s;
  }

  std::vector<IndexCacheSpec> shrinks() const {
    Shrinks<IndexCacheSpec> shrinks(*this);
    shrinks.part(&IndexCacheSpec::slots);
    shrinks.lower_to(&IndexCacheSpec::head_dim, {8, 32, 128});
    settings_of<IndexCacheSpec>().shrink(shrinks);
    shrink_quantized(shrinks);
    std::vector<IndexCacheSpec> simpler = shrinks.take();
    std::erase_if(simpler, [](const IndexCacheSpec& s) {
      return size_against(s.form(), s.head_dim, s.slots.page_size) != nullptr;
    });
    return simpler;
  }

  Case build(const Contract& contract) const {
    const IndexCache cache = IndexCache::zeros(slots.pages(), slots.page_size, head_dim, form());
    const auto fill = [&](std::span<double> row, int64_t token, int64_t /*head*/) {
      const KeyedRandom random = KeyedRandom(slots.seed)[token];
      for (int64_t b = 0; b < cache.blocks(); ++b)
        values.fill(row.subspan(b * cache.block(), cache.block()), scaling.rule(),
                    b == 0 ? random : random("block")[b]);
    };
    const Tensor k = slots.rows(values.dtype, {head_dim}, placement.poison_for("k", contract), fill);
    slots.fill_cache(cache.bytes, placement.poison_for("cache", contract));
    Case c = slots.start_case(scaling.params());
    if (layout == IndexLayout::shuffled) c.params["layout"] = std::string("shuffled");
    c.inputs.insert({{"k", k}, {"cache", cache.bytes}});
    return c;
  }
};

}  // namespace

struct QuantizeOp {
  static constexpr auto kName = "quantize";
  using Args = QuantizeArgs;
  using Spec = QuantizeSpec;

  static Contract::Schema schema() { return {.inputs = {"x"}, .fields = {"scaling", "scale_floor"}}; }

  static CaseInfo describe(const Args& a, const Contract& /*contract*/) {
    return {.summary = fmt::format("{}; {} of {}; {} to {}", count_of(a.tokens(), "token"),
                                   count_of(a.blocks(), "block"), a.block, name_of(a.x.dtype),
                                   format_name(a.scaling)),
            .row_tensors = {"x", "codes"},
            .far = {{"x"}, {"codes", "scales"}}};
  }

  static Tensors solve(const Args& a) { return reference::quantize(a); }

  static Verdict judge(const Args& a, const Contract& contract, const Tensors& actual) {
    const Tensor codes = actual.at("codes").compact();
    const Tensor& scales = actual.at("scales");
    for (int64_t t = 0; t < a.tokens(); ++t) {
      const std::vector<double> row = reference::row_of(a.x, a.x.at(t));
      for (int64_t b = 0; b < a.blocks(); ++b) {
        const Verdict verdict =
            judge_block(std::span(row).subspan(b * a.block, a.block), a.scaling,
                        codes.at(t, a.scaling.code_bytes(b * a.block)), scales.at(t, b), contract);
        if (verdict.failed()) return located(fmt::format("row {}, block {}", t, b), verdict);
      }
    }
    return {};
  }
};

template Operation define_operation<QuantizeOp>();

struct WriteIndexCacheOp {
  static constexpr auto kName = "write_index_cache";
  using Args = WriteIndexCacheArgs;
  using Spec = IndexCacheSpec;

  static Contract::Schema schema() {
    return {.inputs = {"k", "slot_mapping", "cache"}, .fields = {"scaling", "scale_floor"}};
  }

  static CaseInfo describe(const Args& a, const Contract& /*contract*/) {
    CaseInfo info = slots_of(a).describe({"cache"}, {"k"});
    info.summary +=
        fmt::format("; keys of {}; {} to {}", a.cache.head_dim, name_of(a.k.dtype), format_name(a.scaling));
    info.row_tensors = {"k"};
    return info;
  }

  static Tensors solve(const Args& a) { return {{"cache", reference::write_index_cache(a)}}; }

  static Verdict judge(const Args& a, const Contract& contract, const Tensors& actual) {
    const IndexCache before = a.cache.unshuffled();
    const IndexCache after = a.cache.in(actual.at("cache").compact()).unshuffled();
    for (const SlotMapping::Store& store : a.mapping.stores()) {
      const std::vector<double> key = reference::row_of(a.k, a.k.at(store.token));
      for (int64_t b = 0; b < after.blocks(); ++b) {
        const Verdict verdict =
            judge_block(std::span(key).subspan(b * after.block(), after.block()), a.scaling,
                        after.codes_at(store.slot, b), after.scale_at(store.slot, b), contract);
        if (!verdict.failed()) continue;
        const std::string block = after.blocks() > 1 ? fmt::format(", block {}", b) : "";
        return located(place_of("cache", after.page_size, store, "k") + block, verdict);
      }
    }
    return both(judge_other_slots("a code of cache", before.code_bytes(), after.code_bytes(), a.mapping),
                judge_other_slots("a scale of cache", before.scale_bytes(), after.scale_bytes(), a.mapping));
  }

  static void hypotheses(HypothesisTester& tester) {
    const bool is_shuffled =
        Args::read(tester.c().inputs, tester.c().params).cache.form == IndexForm::shuffled;
    if (is_shuffled) return;  // a slot's codes are then no slice of the cache
    reserved_slot_hypothesis(tester, [](const Case& c) {
      const IndexCache cache = Args::read(c.inputs, c.params).cache;
      return std::vector{cache.code_bytes(), cache.scale_bytes()};
    });
  }
};

template Operation define_operation<WriteIndexCacheOp>();

}  // namespace attncheck
