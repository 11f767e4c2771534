// The settings of `compress_kv`, and how its specs are drawn and shrunk.
#include "core/indexer/hadamard.h"
#include "harness/generate/schedule.h"
#include "harness/ops/cache/compress_spec.h"
#include "harness/ops/cache/reserved_slot.h"

namespace attncheck {
namespace {

using EntryStore = CompressKvSpec::Store;
using CompressRows = SettingRows<CompressKvSpec, CompressKvArgs>;

// With fewer numbers to a page, far offsets would need page numbers past 2^31.
constexpr int64_t kLeastStoredWidth = 4;

void add_step_settings(CompressRows& rows) {
  using S = CompressKvSpec;
  using A = CompressKvArgs;
  const Names floats = names_of(kOutputTypes);
  const Draw::Weighted usual{{"bf16", 3}, {"f32", 2}, {"f16", 1}};
  rows.add(Setting::choice("dtype", floats))
      .member(&S::dtype)
      .read([](const A& a) { return a.x.dtype; })
      .weights(usual);
  rows.add(Setting::choice("out_dtype", floats))
      .member(&S::out_dtype)
      .read(&A::out_dtype)
      .parameter()
      .weights(usual)
      .shrinks_to("bf16")
      .shown();
  rows.add(Setting::integer("head_dim", 1, limits::kHeadDim))
      .classes({33, 129, 257})
      .tile(size_classes::kChannelTile)
      .read(&A::head_dim);
  rows.add(Setting::integer("ratio", 1, limits::kTokens)).classes({2, 5, 17}).read(&A::ratio);
  rows.add(Setting::flag("overlap")).member(&S::overlap).read(&A::overlap).parameter().shown();
  rows.add(Setting::flag("scores")).input().member(&S::scores).chance(0.85).shown();
  rows.add(Setting::flag("score_bias")).input().member(&S::score_bias).shown();
  rows.add(Setting::flag("norm_weight")).input().member(&S::norm_weight).shown();
  rows.add(Setting::real("eps", 0, 1, A::kDefaultEps))
      .member(&S::eps)
      .read(&A::eps)
      .parameter()
      .chance(0.3, [](Draw& d) -> Value { return std::pow(10.0, -static_cast<double>(d.one_of({2, 5, 8}))); })
      .shown();
  rows.add(Setting::integer("rope_dim", 0, limits::kHeadDim, 0))
      .member(&S::rope_dim)
      .read(&A::rope_dim)
      .shown();
  rows.add(Setting::flag("hadamard")).member(&S::hadamard).read(&A::hadamard).parameter().shown();
  const auto add_type = [&](const char* name, DType S::* member, std::optional<Tensor> A::* input) {
    rows.add(Setting::choice(name, floats)).member(member).shrinks_to("f32").read([input](const A& a) {
      return a.*input ? std::optional((a.*input)->dtype) : std::nullopt;
    });
  };
  add_type("bias_dtype", &S::bias_dtype, &A::score_bias);
  add_type("norm_dtype", &S::norm_dtype, &A::norm_weight);
  add_type("cos_sin_dtype", &S::cos_sin_dtype, &A::cos_sin);
  rows.add(Setting::choice("family", {"normal", "peaked", "tiny", "wide"}))
      .member(&S::family)
      .weights({{"normal", 3}, {"peaked", 2}, {"tiny", 2}, {"wide", 2}})
      .shrinks_to("normal");
}

void add_state_settings(CompressRows& rows) {
  using S = CompressKvSpec;
  using A = CompressKvArgs;
  rows.add_part(RequestSpec::settings().only({"batch", "lq", "lk"}), kNoSpec,
                [](const A& a) { return requests_of(a); });
  rows.add(Setting::integer("page_size", 1, limits::kTokens)).classes({2, 5, 17}).read([](const A& a) {
    return a.paging.page_size;
  });
  rows.add(Setting::flag("ring")).member(&S::ring).chance(0.35);
  rows.add(Setting::flag("rejected_drafts")).member(&S::rejected_drafts).chance(0.35);
  rows.add(Setting::flag("padding"))
      .member(&S::padding)
      .read([](const A& a) { return a.cu_seqlens_q.integer(a.paging.batch) < a.tokens(); })
      .shown();
  rows.add_index_dtype().member(&S::index_dtype).weights({{"i32", 3}, {"i64", 1}});
}

void add_store_settings(CompressRows& rows) {
  using S = CompressKvSpec;
  using A = CompressKvArgs;
  rows.add(Setting::choice("cache_format", S::kStoreNames))
      .member(&S::store)
      .read([](const A& a) { return a.cache ? a.cache->format : "none"; })
      .shrinks_to("none")
      .shown();
  rows.add(Setting::flag("pow2_scale"))
      .member(&S::pow2_scale)
      .read([](const A& a) {
        return a.cache && EntryCache::takes_pow2_scale(a.cache->format) ? std::optional(a.cache->rule.pow2)
                                                                        : std::nullopt;
      })
      .shown();
  rows.add(Setting::integer("cache_page_size", 1, limits::kTokens)).classes({2, 17}).read([](const A& a) {
    return a.cache ? std::optional(a.cache->page_size) : std::nullopt;
  });
  rows.add(Setting::flag("skipped_slots")).member(&S::skipped_slots).read([](const A& a) {
    return a.cache && std::ranges::any_of(a.closing_tokens(), [&](const A::Token& token) {
             return token.row < a.mapping.slots.shape[0] && a.mapping.slots.integer(token.row) < 0;
           });
  });
  rows.add(Setting::flag("extra_rows")).member(&S::extra_rows).read([](const A& a) {
    return a.cache && a.mapping.slots.shape[0] < a.tokens();
  });
  rows.add(reserved_slot_setting())
      .member(&S::reserved_slot)
      .read([](const A& a) { return a.mapping.reserved; })
      .shown();
}

void draw_entry_store(CompressKvSpec& s, Draw& d, const DrawContext& context) {
  Draw::Weighted formats;
  for (const std::string& name : CompressKvSpec::kStoreNames) {
    if (name != "none" || !contains(context.contract.omits, "out"))
      formats.emplace_back(name, name == "none" ? 3 : 1);
  }
  s.store =
      enum_named<EntryStore>("cache_format", d.choice("cache_format", formats), CompressKvSpec::kStoreNames);
  const bool stores = s.store != EntryStore::none;
  if (EntryCache::takes_pow2_scale(s.store_name())) {
    s.pow2_scale = d.flag("pow2_scale", 0.5);
  } else {
    d.leave_out("pow2_scale");
  }
  if (stores) {
    s.cache_page_size = d.integer(
        "cache_page_size", [&] { return d.chance(0.3) ? d.between(2, 40) : d.one_of({1, 2, 16, 64}); });
    s.reserved_slot = draw_reserved_slot(d);
  } else {
    d.leave_out("cache_page_size");
    d.require("reserved_slot", int64_t{-1});
  }
  s.padding = d.flag("padding", 0.25);
  s.skipped_slots = d.flag_if(stores, "skipped_slots", 0.25);
  s.extra_rows = d.flag_if(stores && s.padding, "extra_rows", 0.5);
}

int64_t propose_entry_width(Draw& d, const CompressKvSpec& s) {
  if (EntryCache::is_packed(s.store_name())) return PackedEntry::kV4Numbers;
  if (s.hadamard || d.chance(0.7)) return d.one_of({32, 64, 128, 128, 128, 256, 512});
  if (s.store == EntryStore::mxfp4) return kMxfp4Block * d.between(1, 7);
  return d.chance(0.7) ? 8 * d.log_between(1, 80) : d.log_between(kLeastStoredWidth, 100);
}

void draw_entry_steps(CompressKvSpec& s, Draw& d) {
  s.hadamard = d.flag("hadamard", 0.25);
  s.head_dim = d.integer("head_dim", [&] { return propose_entry_width(d, s); });
  s.ratio = d.integer(
      "ratio", [&] { return d.chance(0.75) ? d.one_of({1, 2, 4, 4, 4, 4, 16, 128}) : d.log_between(3, 40); });
  s.overlap = d.flag("overlap", s.ratio > 16 ? 0.15 : 0.5);
  s.rope_dim = std::get<int64_t>(d.optional("rope_dim", 0.7, [&]() -> Value {
    if (s.head_dim >= 64 && d.chance(0.6)) return int64_t{64};
    return 2 * (d.chance(0.3) ? s.head_dim / 2 : d.log_between(1, std::max<int64_t>(s.head_dim / 2, 1)));
  }));
  if (s.rope_dim % 2 != 0) d.rule_out("an even rope_dim");
  if (!s.has_valid_widths()) d.rule_out("head_dim");
  s.score_bias = d.flag("score_bias", 0.6);
  s.norm_weight = d.flag("norm_weight", 0.7);
  const auto type_of = [&](bool is_given, const char* name) {
    if (is_given) return dtype_named(d.choice(name, {{"f32", 3}, {"bf16", 2}, {"f16", 1}}));
    d.leave_out(name);
    return DType::f32;
  };
  s.bias_dtype = type_of(s.score_bias, "bias_dtype");
  s.norm_dtype = type_of(s.norm_weight, "norm_dtype");
  s.cos_sin_dtype = type_of(s.rope_dim > 0, "cos_sin_dtype");
}

// Decode, a few drafts, a chunk or a whole prompt, near the ends of groups. One request closes a group.
void draw_compressed_requests(CompressKvSpec& s, Draw& d, const DrawContext& context) {
  const bool full = context.size == Size::full;
  const int64_t rows = (full ? 4'000'000 : 30'000) / s.width();
  const int64_t batch = d.integer("batch", [&]() -> int64_t {
    if (is_empty_case(context) && d.chance(0.9)) return 0;  // not always, since a pin may rule it out
    return d.log_between(1, std::clamp<int64_t>(rows / s.ratio, 2, full ? 64 : 12));
  });
  const int64_t lead = d.between(0, batch - 1);
  const int64_t most_groups = is_due(context, 10, 4) ? ceil_div(full ? 131072 : 5000, s.ratio) : 24;
  const int64_t most_queries = std::clamp<int64_t>(rows / std::max<int64_t>(batch, 1), 2, full ? 4096 : 140);
  const auto keys_of = [&](int64_t id) {
    if (id != lead && d.chance(0.15)) return d.between(0, s.ratio);
    const int64_t rest = d.chance(0.6) ? 0 : d.chance(0.5) ? s.ratio - 1 : d.between(0, s.ratio - 1);
    return s.ratio * d.log_between(1, most_groups) + (id == lead ? std::min(rest, most_queries) : rest);
  };
  const auto queries_of = [&](int64_t id, int64_t keys) {
    const int64_t queries = d.chance(0.05)  ? 0
                            : d.chance(0.3) ? 1
                            : d.chance(0.4) ? d.between(2, 9)
                            : d.chance(0.5) ? d.log_between(1, most_queries)
                                            : std::min(keys, std::max(most_queries, s.ratio + 1));
    return std::min(keys, std::max(queries, id == lead ? keys % s.ratio + 1 : 0));
  };
  s.requests = draw_requests(d, batch, keys_of, queries_of);
  if (has_more_queries_than_keys(s.requests)) d.rule_out("lq");
  const int64_t live = offsets_of(s.requests, &RequestSpec::queries).back() +
                       std::ssize(s.requests) * 2 * (s.ratio + s.page_size);
  if (live > 150'000'000 / s.width() || most_keys(s.requests) > 300'000'000 / (s.rope_dim + batch + 1))
    d.rule_out("at most 3e8 numbers in a tensor");
}

}  // namespace

Requests requests_of(const CompressKvArgs& args) {
  Requests all;
  for (int64_t b = 0; b < args.paging.batch; ++b) all.push_back({b, args.queries(b), args.paging.keys(b)});
  return all;
}

SettingRows<CompressKvSpec, CompressKvArgs> CompressKvSpec::settings() {
  CompressRows rows;
  add_step_settings(rows);
  add_state_settings(rows);
  add_store_settings(rows);
  return rows;
}

bool CompressKvSpec::has_valid_widths() const {
  if (rope_dim % 2 != 0 || rope_dim > head_dim || (hadamard && !is_power_of_two(head_dim))) return false;
  if (EntryCache::is_packed(store_name())) return head_dim == PackedEntry::kV4Numbers;
  if (store == Store::mxfp4) return head_dim % kMxfp4Block == 0;
  return store == Store::none || head_dim >= kLeastStoredWidth;
}

CompressKvSpec CompressKvSpec::draw(Draw& d, const DrawContext& context) {
  CompressKvSpec s;
  s.seed = d.bits();
  draw_entry_store(s, d, context);
  draw_entry_steps(s, d);
  s.page_size = d.integer("page_size",
                          [&] { return d.chance(0.7) ? d.one_of({1, 4, 4, 8, 16}) : d.log_between(2, 40); });
  draw_compressed_requests(s, d, context);
  settings_of<CompressKvSpec>().draw(s, d, context);
  if (s.eps < FLT_MIN) d.rule_out("eps");
  s.placement = PlacementSpec::draw(d, context);
  return s;
}

std::vector<CompressKvSpec> CompressKvSpec::shrinks() const {
  using S = CompressKvSpec;
  Shrinks<S> shrinks(*this);
  shrinks.set_each(&S::requests, fewer_requests(requests));
  // Steps by whole groups come first, since they keep a request's closing tokens.
  for (size_t b = 0; requests.size() <= 2 && b < requests.size(); ++b) {
    const RequestSpec& request = requests[b];
    shrinks.lower(request.cached() / ratio, 0, [&](S& s, int64_t groups) {
      s.requests[b].keys -= (request.cached() / ratio - groups) * ratio;
    });
  }
  shrinks.set_each(&S::requests, shorter_requests(requests, /*keys_cover_queries=*/true));
  for (const int64_t smaller : {1, 2, 4}) {
    const auto scaled = [&](int64_t length) {
      return length / ratio * smaller + std::min(length % ratio, smaller - 1);
    };
    shrinks.change([&](S& s) {
      if (smaller >= ratio) return;
      s.ratio = smaller;
      for (RequestSpec& r : s.requests) r = {r.id, scaled(r.keys) - scaled(r.cached()), scaled(r.keys)};
    });
  }
  settings_of<S>().shrink(shrinks);
  if (store != Store::none) shrinks.set(&S::store, Store::bf16);
  for (const int64_t narrower : {8, 32, 128}) {
    shrinks.change([&](S& s) {
      s.head_dim = std::min(head_dim, narrower);
      s.rope_dim = std::min(rope_dim, s.head_dim);
    });
  }
  shrinks.lower_to(&S::rope_dim, {2, 8});
  shrinks.lower_to(&S::page_size, {1, 4});
  shrinks.lower_to(&S::cache_page_size, {1, 2});
  shrinks.part(&S::placement);
  std::vector<S> simpler = shrinks.take();
  std::erase_if(simpler, [](const S& s) { return !s.has_valid_widths(); });
  return simpler;
}

}  // namespace attncheck
