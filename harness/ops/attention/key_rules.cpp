#include "harness/ops/attention/key_rules.h"

#include <array>
#include <cmath>

#include "core/limits.h"
#include "harness/generate/shuffle.h"
#include "harness/ops/attention/opt_in_forms.h"

namespace attncheck {
namespace {

const Names kKeyRuleSettings{"chosen", "chosen_block", "chosen_heads", "chosen_padding",
                             "chunk",  "chunks_back",  "spans"};

// Nothing if no list has a block, or if they are all full.
std::optional<ChosenPadding> padding_of_lists(const AttentionArgs& a) {
  if (!a.chosen) return std::nullopt;
  std::optional<ChosenPadding> found;
  const int64_t lists = a.chosen->shape[1];
  for (int64_t list = 0; list < a.cu_seqlens_q.integer(a.batch()) * lists; ++list) {
    for (int64_t n = 1; n < a.chosen->shape[2]; ++n) {
      const bool before = a.chosen->integer(list / lists, list % lists, n - 1) >= 0;
      const bool here = a.chosen->integer(list / lists, list % lists, n) >= 0;
      if (here && !before) return ChosenPadding::anywhere;
      if (before && !here) found = ChosenPadding::last;
    }
  }
  return found;
}

void draw_chosen(AttentionSpec& s, Draw& d, double weight, bool is_full_size) {
  s.chosen = d.flag("chosen", 0.3 * weight);
  if (!s.chosen) {
    for (const char* name : {"chosen_block", "chosen_heads", "chosen_padding", "chosen_count"})
      leave_out_unless_pinned_on(d, name);
    return;
  }
  s.chosen_block = std::get<int64_t>(d.optional("chosen_block", 0.75, [&] {
    return d.chance(0.3) ? d.log_between(2, 150)
                         : d.one_of({std::max<int64_t>(s.page_size, 2), 4, 16, 32, 64, 128});
  }));
  s.chosen_heads = d.choice("chosen_heads", {{"each", 2}, {"shared", 1}}) == "each" ? ChosenHeads::each
                                                                                    : ChosenHeads::shared;
  s.chosen_padding = d.choice("chosen_padding", {{"last", 1}, {"anywhere", 1}}) == "last"
                         ? ChosenPadding::last
                         : ChosenPadding::anywhere;
  const int64_t least = s.chosen_padding == ChosenPadding::anywhere ? 2 : 1;
  const int64_t most =
      std::clamp<int64_t>(ceil_div(most_keys(s.requests), s.chosen_block), least, is_full_size ? 2048 : 300);
  s.chosen_count = d.integer("chosen_count", [&] {
    return d.chance(0.15)  ? most + d.between(0, 3)
           : d.chance(0.5) ? d.between(least, most)
                           : d.log_between(least, most);
  });
  if (s.chosen_count < least && s.keep_own_key) d.rule_out("chosen_count");
}

int64_t position_of_query(const AttentionSpec& spec, const RequestSpec& request, int64_t i) {
  return spec.top_left ? i : i + request.keys - request.queries;
}

// `count` different numbers below `end`, by Floyd's method. Those of `certain` come first, as far as they
// fit.
std::vector<int64_t> sample_below(int64_t end, int64_t count, const std::vector<int64_t>& certain,
                                  KeyedRandom random) {
  std::vector<int64_t> sample;
  std::vector<bool> is_taken(end);
  for (int64_t top = end - count; top < end; ++top) {
    const int64_t drawn = random[top].below(top + 1);
    sample.push_back(is_taken[drawn] ? top : drawn);
    is_taken[sample.back()] = true;
  }
  for (size_t n = 0; n < std::min(certain.size(), sample.size()); ++n) {
    const auto held = std::ranges::find(sample, certain[n]);
    if (held != sample.end()) *held = sample[n];
    sample[n] = certain[n];
  }
  return sample;
}

// As an indexer's, most lists have the query's own block and none after it, and many have the first.
std::vector<int64_t> listed_blocks(const AttentionSpec& spec, const RequestSpec& request, int64_t i,
                                   int64_t room, KeyedRandom random) {
  const int64_t own_key = position_of_query(spec, request, i);
  const int64_t all = ceil_div(request.keys, spec.chosen_block);
  const int64_t own = own_key < 0 ? -1 : std::min(own_key / spec.chosen_block, all - 1);
  const bool looks_ahead = !spec.causal || KeyedRandom(spec.seed)("looks ahead").chance(0.3);
  const int64_t end = looks_ahead ? all : own + 1;
  int64_t count = std::min(room, end);
  if (count > 0 && random("short").chance(0.25))
    count = random("count").below(count) + (spec.keep_own_key ? 1 : 0);
  std::vector<int64_t> certain;
  const bool sees_earlier_keys = spec.mask == Mask::none && spec.bias_mask == Mask::none && !spec.positions &&
                                 spec.window_left < 0 && spec.chunk == 0;
  if (own >= 0 && (random("own").chance(0.7) || (spec.keep_own_key && !sees_earlier_keys))) {
    certain.push_back(own);
  } else if (own >= 0 && spec.keep_own_key) {  // any earlier block keeps the row from being empty
    certain.push_back(random("earlier").below(own + 1));
  }
  if (own != 0 && std::ranges::count(certain, 0) == 0 && random("first").chance(0.3)) certain.push_back(0);
  std::vector<int64_t> blocks = sample_below(end, count, certain, random("blocks"));
  if (KeyedRandom(spec.seed)("sorted").chance(0.3)) {
    std::ranges::sort(blocks);
    return blocks;
  }
  std::vector<int64_t> shuffled;
  for (const int64_t n : random_order(count, random("order"))) shuffled.push_back(blocks[n]);
  return shuffled;
}

}  // namespace

void add_key_rules(SettingRows<AttentionSpec, AttentionArgs>& rows) {
  using A = AttentionArgs;
  using S = AttentionSpec;
  const auto add = [&](const Setting& setting) { return rows.add(Setting::opt_in(setting, *setting.off)); };
  const auto if_set = [](bool is_set, auto value) { return is_set ? std::optional(value) : std::nullopt; };
  add(Setting::flag("chosen")).member(&S::chosen).input().shown();
  add(Setting::integer("chosen_block", 1, limits::kTokens, 1))
      .member(&S::chosen_block)
      .classes({size_classes::kKeyTile})
      .read([=](const A& a) { return if_set(a.chosen.has_value(), a.chosen_block); })
      .shown();
  add(Setting::choice("chosen_heads", {"each", "shared"}, "each"))
      .member(&S::chosen_heads)
      .read([=](const A& a) {
        return if_set(a.chosen && a.kv_heads() > 1,
                      a.has_head_lists() ? ChosenHeads::each : ChosenHeads::shared);
      })
      .shown();
  add(Setting::choice("chosen_padding", {"last", "anywhere"}, "last"))
      .member(&S::chosen_padding)
      .read(padding_of_lists)
      .shown();
  // With one class it adds nothing to a plan, and so need not be opt-in.
  rows.add(Setting::integer("chosen_count", 0, limits::kTokens)).classes({0}).read([](const A& a) {
    return a.chosen ? std::optional(a.chosen->shape[2]) : std::nullopt;
  });
  add(Setting::integer("chunk", 0, limits::kTokens, 0))
      .member(&S::chunk)
      .classes({size_classes::kKeyTile})
      .read(&A::chunk)
      .shown();
  add(Setting::integer("chunks_back", 0, limits::kTokens, 0))
      .member(&S::chunks_back)
      .read([=](const A& a) { return if_set(a.chunk > 0, a.chunks_back); })
      .shown();
  add(Setting::flag("spans")).member(&S::spans).input().shown();
}

void draw_key_rules(AttentionSpec& spec, Draw& d, const DrawContext& context, bool hides_none) {
  if (!allows_any_on(d, kKeyRuleSettings)) {
    if (d.allowed().is_pinned("chosen_count")) d.rule_out("chosen");
    return;
  }
  Names settings = kKeyRuleSettings;
  settings.emplace_back("chosen_count");
  const bool is_asked_for =
      std::ranges::any_of(settings, [&](const std::string& name) { return d.allowed().is_pinned(name); });
  const double weight = !is_asked_for && (hides_none || is_kept_plain(d, context, {})) ? 0 : 1;
  draw_chosen(spec, d, weight, context.size == Size::full);

  const bool is_aligned =
      context.contract.conventions.causal != CausalCorner::top_left ||
      std::ranges::all_of(spec.requests, [](const RequestSpec& r) { return r.queries == r.keys; });
  const bool is_possible = spec.mask == Mask::none && !spec.positions && is_aligned;
  const int64_t longest = std::max<int64_t>(most_keys(spec.requests), 2);
  spec.chunk = std::get<int64_t>(d.optional("chunk", is_possible ? 0.3 * weight : 0, [&] {
    return d.chance(0.4) ? d.log_between(1, longest)
                         : near_edge(d, 1, longest, {spec.page_size, 16, 32, 64, 128});
  }));
  if (spec.chunk > 0) {
    if (!is_possible) d.rule_out("chunk");
    spec.chunks_back =
        std::get<int64_t>(d.optional("chunks_back", 0.4, [&] { return d.one_of({1, 1, 1, 2, 3, 7}); }));
  } else {
    leave_out_unless_pinned_on(d, "chunks_back");
  }
  const bool hides_keys = spec.causal || spec.window_left >= 0 || spec.window_right >= 0 || spec.chunk > 0;
  spec.spans = d.flag_if(is_possible, "spans", (hides_keys ? 0.3 : 0.03) * weight);
}

std::vector<int64_t> chosen_list(const AttentionSpec& spec, const RequestSpec& request, int64_t i,
                                 int64_t list) {
  const KeyedRandom random = KeyedRandom(spec.seed)("chosen")[request.id][request.queries - i][list];
  std::vector<int64_t> entries(spec.chosen_count, -1);
  if (spec.chosen_padding == ChosenPadding::last || spec.chosen_count < 2) {
    std::ranges::copy(listed_blocks(spec, request, i, spec.chosen_count, random), entries.begin());
    return entries;
  }
  // A hole comes before some block of every list, and may hold any negative number.
  for (int64_t n = 0; n < spec.chosen_count; ++n) {
    if (random("hole")[n].chance(0.2)) entries[n] = random[n].chance(0.5) ? -2 : INT32_MIN;
  }
  const std::vector<int64_t> blocks = listed_blocks(spec, request, i, spec.chosen_count - 1, random);
  std::vector<int64_t> places =
      sample_below(spec.chosen_count, std::ssize(blocks), {spec.chosen_count - 1}, random("places"));
  std::ranges::sort(places);
  for (size_t n = 0; n < blocks.size(); ++n) entries[places[n]] = blocks[n];
  return entries;
}

int64_t span_count(const AttentionSpec& spec) { return 1 + KeyedRandom(spec.seed)("spans").below(4); }

// Each lies around a query, often with an end on it or just beside it. Some pass Lk, and some are padding.
std::vector<PositionSpan> spans_of(const AttentionSpec& spec, const RequestSpec& request) {
  std::vector<PositionSpan> spans;
  for (int64_t n = 0; n < span_count(spec); ++n) {
    const KeyedRandom random = KeyedRandom(spec.seed)("spans")[request.id][n];
    const int64_t query = random("query").below(std::max<int64_t>(request.queries, 1));
    const int64_t centre = std::max<int64_t>(position_of_query(spec, request, query), 0);
    const auto reach = [&](const char* side) {
      const KeyedRandom own = random(side);
      return own("near").chance(0.3) ? own.below(3) - 1
                                     : static_cast<int64_t>(std::exp2(own.uniform(1, 8.5)));
    };
    const PositionSpan span{std::max<int64_t>(centre - reach("before"), 0), centre + reach("after")};
    const std::array<PositionSpan, 4> paddings{
        {{0, 0}, {-1, -1}, {centre, centre}, {span.last + 2, span.first}}};
    spans.push_back(n > 0 && random("padding").chance(0.3) ? paddings.at(random("kind").below(4)) : span);
  }
  if (KeyedRandom(spec.seed)("padding first").chance(0.3)) std::ranges::reverse(spans);
  return spans;
}

std::vector<int64_t> edges_of_key_rules(const AttentionSpec& spec, const RequestSpec& request, int64_t i) {
  std::vector<int64_t> edges;
  if (i < 0 || i >= request.queries) return edges;
  if (const int64_t position = position_of_query(spec, request, i); spec.chunk > 0 && position >= 0) {
    const int64_t own = position / spec.chunk;
    for (const int64_t chunk : {own - spec.chunks_back, own, own + 1}) edges.push_back(chunk * spec.chunk);
  }
  if (spec.spans) {
    for (const auto [first, last] : spans_of(spec, request)) edges.insert(edges.end(), {first, last + 1});
  }
  if (spec.chosen) {
    std::vector<int64_t> blocks = chosen_list(spec, request, i, 0);
    std::erase_if(blocks, [](int64_t block) { return block < 0; });
    if (blocks.empty()) return edges;
    for (const int64_t block : {blocks.front(), blocks.back()})
      edges.insert(edges.end(), {block * spec.chosen_block, (block + 1) * spec.chosen_block});
  }
  return edges;
}

}  // namespace attncheck
