#include "harness/ops/indexer/logits_spec.h"

#include <cmath>

#include "core/limits.h"
#include "core/microscaling.h"

namespace attncheck {
namespace {

const Names kValuesNames{"normal", "offset", "wide"};
const Names kWeightsNames{"f32", "bf16", "none"};

constexpr int64_t kMostRatio = 1024;

// The keys of a request with no queries are live, so they are poisoned only if the contract asks.
bool is_written(const RequestSpec& request, const Contract& contract) {
  return request.queries > 0 || contract.poisoned_keys != PoisonedKeys::masked;
}

std::optional<bool> has_unordered_windows(const IndexLogitsArgs& a) {
  if (a.paged) return std::nullopt;
  const std::vector<KeyWindow> windows = a.windows();
  return !std::ranges::is_sorted(windows, {}, &KeyWindow::begin) ||
         !std::ranges::is_sorted(windows, {}, &KeyWindow::end);
}

}  // namespace

int64_t longest_context(const IndexLogitsArgs& a) {
  if (a.paged) return most_keys(requests_of_logits(a).requests());
  int64_t longest = 0;
  for (const KeyWindow& window : a.windows()) longest = std::max(longest, window.end - window.begin);
  return longest;
}

SettingRows<IndexLogitsSpec, IndexLogitsArgs> IndexLogitsSpec::settings() {
  using S = IndexLogitsSpec;
  using A = IndexLogitsArgs;
  SettingRows<S, A> rows;
  rows.add(Setting::choice("form", {"paged", "ragged"})).read([](const A& a) {
    return a.paged ? "paged" : "ragged";
  });
  rows.add(Setting::choice("dtype", {"e4m3fn", "e4m3fnuz", "bf16", "f16"})).read([](const A& a) {
    return a.is_mxfp4() ? std::nullopt : std::optional(a.q.dtype);
  });
  rows.add(Setting::integer("heads", 1, limits::kHeads)).classes(size_classes::kHeads).read(&A::heads);
  rows.add(Setting::integer("head_dim", 1, limits::kHeadDim))
      .classes(size_classes::kHeadDim)
      .tile(size_classes::kChannelTile)
      .read(&A::head_dim);
  rows.add(Setting::flag("k_scale")).read([](const A& a) {
    return a.paged || a.is_mxfp4() ? std::nullopt : std::optional(a.keys.scale_bytes.has_value());
  });
  rows.add(Setting::flag("unordered_windows")).member(&S::unordered_windows).read(has_unordered_windows);
  rows.add(Setting::flag("long_context")).read([](const A& a) {
    return longest_context(a) > kLongIndexContext;
  });
  rows.add(Setting::choice("family", kValuesNames))
      .member(&S::family)
      .weights({{"normal", 2}, {"offset", 1}, {"wide", 1}})
      .shrinks_to("normal");
  rows.add(mxfp4_setting()).member(&S::mxfp4).read(&A::is_mxfp4);
  rows.add(Setting::opt_in(Setting::flag("plain_cache"), false)).read([](const A& a) {
    return a.paged && !a.keys.scale_bytes;
  });
  rows.add(index_layout_setting())
      .member(&S::layout)
      .read([](const A& a) { return layout_of(a.keys.form); })
      .shown();
  rows.add(Setting::opt_in(Setting::integer("ratio", 1, kMostRatio, 1), int64_t{1}))
      .read([](const A& a) { return a.paged ? a.paged->ratio : 1; })
      .shown();
  rows.add(Setting::opt_in(Setting::choice("weights_dtype", kWeightsNames), "f32"))
      .member(&S::weights_dtype)
      .read([](const A& a) { return a.has_weights ? name_of(a.weights.dtype) : std::string("none"); })
      .shrinks_to("f32")
      .shown();
  rows.add(Setting::opt_in(Setting::choice("out_dtype", {"f32", "bf16"}, "f32"), "f32"))
      .member(&S::out_dtype)
      .read(&A::out_dtype)
      .shown();
  rows.add_part(IndexBatch::settings(), &S::batch, requests_of_logits);
  return rows;
}

IndexLogitsSpec IndexLogitsSpec::draw(Draw& d, const DrawContext& context) {
  const bool full = context.size == Size::full;
  IndexLogitsSpec s;
  s.seed = d.bits();
  s.paged = d.choice("form", {{"paged", 3}, {"ragged", 2}}) == "paged";
  s.draw_keys(d);
  const int64_t ratio = s.draw_options(d);
  const int64_t long_keys = IndexBatch::propose_long_keys(d, context);
  const bool narrow = !full && long_keys > 100000;
  s.heads = d.integer("heads", [&] {
    return narrow                       ? d.between(1, 8)
           : d.chance(full ? 0.7 : 0.3) ? d.one_of({64, 64, 32})
                                        : d.log_between(1, 128);
  });
  s.head_dim = d.integer("head_dim", [&]() -> int64_t {
    const int64_t size = narrow ? 16 : d.chance(0.2) ? 8 * d.between(1, 32) : d.one_of({32, 64, 128, 128});
    return round_up(size, head_unit(s.form()));
  });
  if (s.paged) {
    for (const char* name : {"k_scale", "unordered_windows"}) d.leave_out(name);
  } else {
    if (s.mxfp4) {
      d.leave_out("k_scale");
    } else {
      s.k_scale = d.flag("k_scale", is_fp8(s.dtype) ? 0.85 : 0.15);
    }
    s.unordered_windows = d.flag("unordered_windows", 0.3);
  }
  const int64_t products = round_up(s.heads, 16) * (s.head_dim + 32);
  s.batch = IndexBatch::draw(d, context,
                             {.pairs = (full ? 8'000'000'000 : 60'000'000) / products,
                              .tokens = full ? 2048 : 150,
                              .long_keys = long_keys,
                              .paged = s.paged,
                              .page_unit = page_unit(s.form()),
                              .ratio = ratio});
  if (const char* size = size_against(s.form(), s.head_dim, s.batch.page_size)) d.rule_out(size);
  settings_of<IndexLogitsSpec>().draw(s, d, context);
  s.placement = PlacementSpec::draw(d, context);
  return s;
}

void IndexLogitsSpec::draw_keys(Draw& d) {
  mxfp4 = d.flag("mxfp4", 0.08);
  const bool plain_cache = d.flag_if(paged && !mxfp4, "plain_cache", 0.05);
  const bool may_shuffle = paged && !mxfp4 && !plain_cache;
  layout = draw_index_layout(d, may_shuffle ? 0.08 : 0);
  if (layout == IndexLayout::shuffled && !may_shuffle) d.rule_out("layout");
  if (mxfp4) {
    d.leave_out("dtype");
    return;
  }
  Draw::Weighted types{{"bf16", 2}, {"f16", 1}};
  if (!plain_cache) types.insert(types.begin(), {{"e4m3fn", 3}, {"e4m3fnuz", 2}});
  dtype = dtype_named(d.choice("dtype", types));
  if (has_plain_cache() != plain_cache) d.rule_out("dtype");
}

// Returns the ratio. The models that have MXFP4 or a plain cache have these options too.
int64_t IndexLogitsSpec::draw_options(Draw& d) {
  const double often = mxfp4 || has_plain_cache() ? 0.5 : 0.015;
  const auto ratio = std::get<int64_t>(
      d.optional("ratio", paged ? often : 0, [&] { return d.one_of({4, 4, 4, 2, 3, 16, 128}); }));
  if (ratio > 1 && !paged) d.rule_out("ratio");
  weights_dtype = enum_named<Weights>(
      "weights_dtype",
      d.choice("weights_dtype", {{"f32", 1 - often}, {"bf16", often / 2}, {"none", often / 2}}),
      kWeightsNames);
  out_dtype = dtype_named(d.choice("out_dtype", {{"f32", 1}, {"bf16", often}}));
  return ratio;
}

std::vector<IndexLogitsSpec> IndexLogitsSpec::shrinks() const {
  using S = IndexLogitsSpec;
  Shrinks<S> shrinks(*this);
  shrinks.part(&S::batch);
  shrinks.lower(&S::heads, 1);
  shrinks.lower_to(&S::head_dim, {8, 32, 64, 128});
  settings_of<S>().shrink(shrinks);
  if (!paged && !mxfp4) shrinks.set(&S::k_scale, false);
  if (has_plain_cache()) shrinks.set(&S::dtype, DType::e4m3fn);
  for (const int64_t ratio : {int64_t{1}, std::min<int64_t>(batch.ratio, 2)})
    shrinks.change([&](S& s) { s.batch.ratio = ratio; });
  shrinks.part(&S::placement);
  std::vector<S> simpler = shrinks.take();
  std::erase_if(simpler,
                [](const S& s) { return size_against(s.form(), s.head_dim, s.batch.page_size) != nullptr; });
  return simpler;
}

void IndexLogitsSpec::fill(std::span<double> row, KeyedRandom random) const {
  const bool zeros = family == Values::wide && random("zeros").chance(0.05);
  for (int64_t i = 0; i < std::ssize(row); ++i) {
    const double x = unit() * random[i].normal();
    row[i] = zeros                      ? 0
             : family == Values::offset ? 2 * unit() + x / 2
             : family == Values::wide   ? std::ldexp(x, 3 - static_cast<int>(random[i][0].below(20)))
                                        : x;
  }
}

// Neighbouring blocks have different scales, so that another block's shows. In `wide` the codes are uniform,
// and some blocks are zeros under one of the two least scales.
void IndexLogitsSpec::store_mxfp4(const KeyPages& rows, Slot slot, KeyedRandom random) const {
  const bool wide = family == Values::wide;
  const int64_t octaves = wide ? 24 : 4;
  std::byte* codes = rows.codes.at(slot.page, slot.offset);
  for (int64_t b = 0; b < head_dim / kMxfp4Block; ++b) {
    const KeyedRandom block = random("block")[b];
    const bool zeros = wide && block("zeros").chance(0.1);
    const int64_t scale = zeros ? block.below(2) : e8m0::kBias - octaves / 2 + block.below(octaves);
    *rows.scale_bytes->at(slot.page, slot.offset, b) = static_cast<std::byte>(scale);
    for (int64_t i = b * kMxfp4Block; i < (b + 1) * kMxfp4Block; ++i) {
      const auto any_code = static_cast<uint32_t>(random[i].below(16));
      const double x = family == Values::offset ? 3 + random[i].normal() : 2 * random[i].normal();
      e2m1::set_code(codes, i, zeros ? any_code & e2m1::kSign : wide ? any_code : e2m1::encode(x));
    }
  }
}

void IndexLogitsSpec::add_key(const KeyPages& keys, Slot slot, const RequestSpec& request, int64_t j) const {
  const KeyedRandom random = KeyedRandom(seed)[-1 - request.id][j];
  if (mxfp4) {
    store_mxfp4(keys, slot, random);
    return;
  }
  std::vector<double> codes(head_dim);
  fill(codes, random);
  store_key(keys, slot, codes, k_scale ? std::exp2(random[-1].uniform(-3, 3)) / unit() : 1);
}

Tensor IndexLogitsSpec::add_unused(Case& c, const std::string& name, DType type, const Shape& shape,
                                   const Contract& contract) const {
  return c.inputs[name] = placement.poisoned(name, type, shape, contract);
}

// The input `name` and its scales. `shape` is that of their rows, with one axis or two.
KeyPages IndexLogitsSpec::add_unused_mxfp4(Case& c, const std::string& name, Shape shape,
                                           const Contract& contract) const {
  shape.push_back(head_dim / 2);
  const Tensor codes = c.inputs[name] = Tensor::full(DType::u8, shape, kUnusedFp4Codes);
  shape.back() = head_dim / kMxfp4Block;
  const Poison poison = contains(contract.finite_unused, name)
                            ? Poison::stale
                            : placement.poison_for(name + "_scale", contract);
  const Tensor scales = c.inputs[name + "_scale"] = Tensor::full(DType::u8, shape, unused_e8m0(poison));
  return codes.rank() == 2 ? KeyPages::ragged(codes, scales) : KeyPages{codes, scales, IndexForm::mxfp4};
}

KeyPages IndexLogitsSpec::add_cache(Case& c, const Paging& paging, const Contract& contract) const {
  if (has_plain_cache())
    return {add_unused(c, "cache", dtype, {paging.pages, paging.page_size, head_dim}, contract),
            std::nullopt};
  const IndexCache cache =
      unused_cache(paging, head_dim, dtype, placement.poison_for("cache", contract), form());
  c.inputs["cache"] = cache.bytes;
  return KeyPages::of(cache, mxfp4 ? DType::u8 : dtype);
}

void IndexLogitsSpec::add_paged_keys(Case& c, const Contract& contract) const {
  const Paging paging =
      batch.add_tables(c.inputs, KeyedRandom(seed)("pages"), placement.poison_for("block_table", contract))
          .paging;
  const KeyPages keys = add_cache(c, paging, contract);
  for (int64_t b = 0; b < paging.batch; ++b) {
    const RequestSpec& request = batch.requests[b];
    for (int64_t j = 0; is_written(request, contract) && j < request.keys / batch.ratio; ++j)
      add_key(keys, paging.locate(b, j), request, j);
  }
}

// Spare keys lie before each request, so that no window starts on a tile by design.
void IndexLogitsSpec::add_ragged_keys(Case& c, const Contract& contract) const {
  std::vector<int64_t> firsts, ks, ke;
  int64_t total = batch.spare;
  for (const RequestSpec& request : batch.requests) {
    firsts.push_back(total);
    for (int64_t i = 0; i < request.queries; ++i) {
      const KeyedRandom random = KeyedRandom(seed)("window")[request.id][i];
      const bool any = unordered_windows && i > 0;
      const int64_t causal = std::max<int64_t>(request.keys - request.queries + i + 1, 0);
      const int64_t end = !unordered_windows ? causal : any ? random.below(request.keys + 1) : request.keys;
      ks.push_back(total + (any ? random("begin").below(end + 1) : 0));
      ke.push_back(total + end);
    }
    total += request.keys + batch.spare;
  }
  std::optional<Tensor> scales;
  if (k_scale && !mxfp4) scales = add_unused(c, "k_scale", DType::f32, {total}, contract);
  const KeyPages keys =
      mxfp4 ? add_unused_mxfp4(c, "k", {total}, contract)
            : KeyPages::ragged(add_unused(c, "k", dtype, {total, head_dim}, contract), scales);
  for (size_t b = 0; b < firsts.size(); ++b) {
    const RequestSpec& request = batch.requests[b];
    for (int64_t j = 0; is_written(request, contract) && j < request.keys; ++j)
      add_key(keys, {firsts[b] + j, 0}, request, j);
  }
  c.inputs["ks"] = Tensor::of(batch.index_dtype, ks);
  c.inputs["ke"] = Tensor::of(batch.index_dtype, ke);
}

void IndexLogitsSpec::add_queries(Case& c, const Contract& contract) const {
  const KeyPages q =
      mxfp4 ? add_unused_mxfp4(c, "q", {batch.tokens(), heads}, contract)
            : KeyPages{add_unused(c, "q", dtype, {batch.tokens(), heads, head_dim}, contract), std::nullopt};
  const Tensor weights = add_unused(c, "weights", weights_dtype == Weights::bf16 ? DType::bf16 : DType::f32,
                                    {batch.tokens(), heads}, contract);
  std::vector<double> row(head_dim);
  int64_t first = 0;
  for (const RequestSpec& request : batch.requests) {
    for (int64_t n = 0; n < request.queries * heads; ++n) {
      const KeyedRandom random = KeyedRandom(seed)[request.id][n / heads][n % heads];
      const Slot head{first + n / heads, n % heads};
      if (mxfp4) {
        store_mxfp4(q, head, random);
      } else {
        fill(row, random);
        store_key(q, head, row, 1);
      }
      const double gate = random[-1].normal();
      weights.write(weights.at(first + n / heads, n % heads),
                    (family == Values::offset ? std::abs(gate) : gate) / (11 * unit()));
    }
    first += request.queries;
  }
  if (weights_dtype == Weights::none) c.inputs.erase("weights");
}

Case IndexLogitsSpec::build(const Contract& contract) const {
  Case c;
  if (batch.ratio > 1) c.params["ratio"] = batch.ratio;
  if (layout == IndexLayout::shuffled) c.params["layout"] = std::string("shuffled");
  if (out_dtype != DType::f32) c.params["out_dtype"] = name_of(out_dtype);
  add_queries(c, contract);
  if (paged) {
    add_paged_keys(c, contract);
  } else {
    add_ragged_keys(c, contract);
  }
  return c;
}

}  // namespace attncheck
