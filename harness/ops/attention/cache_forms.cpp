#include "harness/ops/attention/cache_forms.h"

#include <array>
#include <cmath>

#include "harness/ops/attention/opt_in_forms.h"

namespace attncheck {
namespace {

const Names kCacheFormSettings{"kv_format", "token_dtype",  "scale_dtype",
                               "swizzle_v", "cache_layout", "fp8_out"};

// What the head sizes and the page size must be multiples of.
struct SizeUnits {
  int64_t head_dim = 1;
  int64_t head_dim_v = 1;
  int64_t page_size = 1;
};

SizeUnits size_units(const AttentionSpec& s) {
  const int64_t block = s.kv_form().block(1);
  if (s.swizzle_v) return {block, 4 * block, 4};
  if (s.stripes == Stripes::none) return {block, block, 1};
  const int64_t stripe = stripe_of(s.kv_dtype);
  return {stripe, 1, s.stripes == Stripes::shuffled ? stripe : 1};
}

class CacheFormDrawer {
 public:
  CacheFormDrawer(AttentionSpec& spec, Draw& d, const DrawContext& context)
      : s_(spec), d_(d), is_plain_(is_kept_plain(d, context, kCacheFormSettings)) {}

  void draw() {
    draw_format();
    draw_stripes();
    draw_output();
    const SizeUnits units = size_units(s_);
    const bool alike = s_.head_dim == s_.head_dim_v;
    s_.head_dim = round_up(s_.head_dim, alike ? std::max(units.head_dim, units.head_dim_v) : units.head_dim);
    s_.head_dim_v = alike ? s_.head_dim : round_up(s_.head_dim_v, units.head_dim_v);
    s_.page_size = round_up(s_.page_size, units.page_size);
    d_.require("head_dim", s_.head_dim);
    d_.require("head_dim_v", s_.head_dim_v);
    d_.require("unequal_head_dims", s_.head_dim != s_.head_dim_v);
    if (s_.form != KeyForm::ragged) d_.require("page_size", s_.page_size);
  }

 private:
  // The first option is "off". Any other takes the place of the settings in `replaced`, so a pin of one of
  // those keeps it off, if it may be off.
  std::string choose(const char* name, bool is_possible, Draw::Weighted options, const Names& replaced) {
    const bool is_pinned_away = std::ranges::any_of(
        replaced, [&](const std::string& other) { return d_.allowed().is_pinned(other); });
    const std::string off = options[0].first;
    if (!is_possible || ((is_plain_ || is_pinned_away) && d_.allowed().allows(name, off))) options.resize(1);
    std::string choice = d_.choice(name, options);
    for (size_t n = 0; choice != off && n < replaced.size(); ++n) d_.require_each(replaced[n], {});
    return choice;
  }

  DType type_if(bool is_used, const char* name, const DTypes& types) {
    if (!is_used) {
      leave_out_unless_pinned_on(d_, name);
      return types[0];
    }
    Draw::Weighted options;
    for (const DType type : types) options.emplace_back(name_of(type), 1);
    return dtype_named(d_.choice(name, options));
  }

  void draw_format() {
    const std::string format =
        choose("kv_format", s_.form != KeyForm::ragged,
               {{"plain", 8}, {"token", 4}, {"q8_0", 2}, {"nvfp4", 3}}, {"kv_dtype", "other_kv_dtype"});
    s_.kv_format = enum_named<KvFormat>("kv_format", format, kKvFormatNames);
    const KvForm form = s_.kv_form();
    const DType codes = type_if(form.format == KvFormat::token, "token_dtype", form.code_types());
    s_.scale_dtype = type_if(form.format == KvFormat::q8_0, "scale_dtype", form.scale_types());
    if (form.has_scales()) s_.kv_dtype = codes;
    if (form.format != KvFormat::nvfp4) return leave_out_unless_pinned_on(d_, "swizzle_v");
    s_.swizzle_v = d_.flag("swizzle_v", 0.4);
  }

  void draw_stripes() {
    const std::string layout =
        choose("cache_layout", s_.form != KeyForm::ragged && s_.kv_format == KvFormat::plain,
               {{"none", 2}, {"striped", 1}, {"shuffled", 1}}, {"layout"});
    s_.stripes = enum_named<Stripes>("cache_layout", layout, kStripesNames);
    if (s_.stripes != Stripes::none) s_.heads_first = false;
  }

  void draw_output() {
    const std::string type =
        choose("fp8_out", true, {{"none", 20}, {"e4m3fn", 2}, {"e4m3fnuz", 1}, {"e5m2", 1}},
               {"out_dtype", "other_out_dtype"});
    if (type == "none") return;
    s_.out_dtype = dtype_named(type);
    s_.out_scale = d_.chance(0.85);
  }

  AttentionSpec& s_;
  Draw& d_;
  bool is_plain_;
};

// The code that a block's largest number gets. In the shifted family that number is the same in every key,
// and stays so, since these codes then differ by powers of two.
double top_code(const AttentionSpec& spec, KeyedRandom random) {
  const bool is_even = spec.family == Family::shifted;
  if (spec.kv_dtype == DType::u8)
    return std::array{6.0, 3.0, 6.0, 4.0, 2.0}.at(random.below(is_even ? 2 : 5));
  if (is_fp8(spec.kv_dtype))
    return std::ldexp(largest(format_of(spec.kv_dtype)), -static_cast<int>(random.below(7)));
  if (is_even) return std::ldexp(112.0, -static_cast<int>(random.below(3)));
  return random("full").chance(0.3) ? 128 : std::round(std::exp2(random.uniform(4, 7)));  // only -128 exists
}

}  // namespace

KvForm AttentionSpec::kv_form() const {
  const KvLayout layout = stripes == Stripes::striped    ? KvLayout::striped
                          : stripes == Stripes::shuffled ? KvLayout::shuffled
                          : heads_first                  ? KvLayout::hnd
                                                         : KvLayout::nhd;
  return {kv_format, layout, swizzle_v};
}

bool AttentionSpec::fits_kv_form() const {
  const SizeUnits units = size_units(*this);
  return kv_form().is_simple() || (form != KeyForm::ragged && head_dim % units.head_dim == 0 &&
                                   head_dim_v % units.head_dim_v == 0 && page_size % units.page_size == 0);
}

void add_cache_forms(SettingRows<AttentionSpec, AttentionArgs>& rows) {
  const auto add_choice = [&](const char* name, const Names& choices) {
    return rows.add(Setting::opt_in(Setting::choice(name, choices, choices[0]), choices[0]));
  };
  const auto only_in = [](KvFormat format, auto read) {
    return [=](const AttentionArgs& a) {
      return a.kv_form().format == format ? std::optional(read(a)) : std::nullopt;
    };
  };
  add_choice("kv_format", kKvFormatNames)
      .read([](const AttentionArgs& a) { return a.kv_form().format; })
      .shown();
  add_choice("token_dtype", names_of(KvForm{KvFormat::token}.code_types()))
      .read(only_in(KvFormat::token, [](const AttentionArgs& a) { return a.k.dtype; }));
  add_choice("scale_dtype", names_of(KvForm{KvFormat::q8_0}.scale_types()))
      .read(only_in(KvFormat::q8_0, [](const AttentionArgs& a) { return a.caches->k.scales->given.dtype; }));
  rows.add(Setting::opt_in(Setting::flag("swizzle_v"), false))
      .member(&AttentionSpec::swizzle_v)
      .read(only_in(KvFormat::nvfp4, [](const AttentionArgs& a) { return a.kv_form().swizzle_v; }))
      .shown();
  add_choice("cache_layout", kStripesNames)
      .member(&AttentionSpec::stripes)
      .read([](const AttentionArgs& a) {
        const KvForm form = a.kv_form();
        return form.has_stripes() ? kKvLayoutNames[static_cast<size_t>(form.layout)] : kStripesNames[0];
      })
      .shown();
  add_choice("fp8_out", {"none", "e4m3fn", "e4m3fnuz", "e5m2"}).read([](const AttentionArgs& a) {
    return is_fp8(a.out_dtype) ? name_of(a.out_dtype) : std::string("none");
  });
}

void draw_cache_forms(AttentionSpec& spec, Draw& d, const DrawContext& context) {
  if (allows_any_on(d, kCacheFormSettings)) CacheFormDrawer(spec, d, context).draw();
}

void store_with_scales(const AttentionSpec& spec, const KvCache& cache, Slot slot, int64_t head,
                       std::span<double> numbers, KeyedRandom random) {
  const double largest_scale = spec.placement.poison == Poison::huge ? 416 : 448;  // 448 is then the poison
  const Tensor& scales = cache.scales->given;
  for (int64_t c = 0; c < cache.scales->column.size; ++c) {
    const std::span<double> block = numbers.subspan(c * cache.block(), cache.block());
    const double most = std::abs(std::ranges::max(block, {}, [](double x) { return std::abs(x); }));
    // A block of zeros has a scale of 0, or any other.
    const double wanted =
        most > 0 ? most / top_code(spec, random[c]) : static_cast<double>(random[c].below(2));
    std::byte* place = cache.scales->at(slot, head, c);
    scales.write(place, std::min(wanted, largest_scale));
    const double scale = scales.read_real(place);
    for (double& x : block) {
      x = scale > 0 ? x / scale : 0;
      if (spec.kv_dtype == DType::i8) x = std::clamp(std::round(x), -128.0, 127.0);
    }
  }
  cache.write_codes(slot, head, numbers.data());
}

}  // namespace attncheck
