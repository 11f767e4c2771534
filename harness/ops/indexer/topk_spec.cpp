#include "harness/ops/indexer/topk_spec.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/keyed_random.h"
#include "core/limits.h"
#include "harness/generate/schedule.h"

namespace attncheck {
namespace {

using Theme = TopkSpec::Theme;

const Names kScoresNames{"normal", "clustered", "ties", "zeros", "extreme", "sorted"};

constexpr int64_t kRealK = 2048;
constexpr int64_t kLongestRow = 262144;
constexpr int64_t kMostScores = 4'000'000'000;
constexpr int64_t kLeastSlots = int64_t{1} << 26;  // that a page table's entries are spread over
constexpr int64_t kMostLaterGroups = 3;            // that are whole, but lie past a row's window

// Of the tokens of all rows. A quick run stays quick, unless it has no smaller `expand` to take.
int64_t most_expanded(const Draw& d, const DrawContext& context) {
  return context.size == Size::quick && d.allowed().allows("expand", int64_t{1}) ? 4'000'000
                                                                                 : kMostScores / 16;
}

// Real-size cases are placed by index, so that any 50 in a row hold each.
Theme theme_of(const DrawContext& context) {
  if (is_due(context, 25, 3)) return Theme::crowded_bin;
  if (is_due(context, 25, 7)) return Theme::many_ties;
  if (is_due(context, 50, 11)) return Theme::crowded_batch;
  return is_due(context, 50, 19) ? Theme::longest_row : Theme::any;
}

int64_t propose_length(Draw& d, Theme theme, int64_t k, bool is_long, bool full) {
  if (is_long && theme == Theme::longest_row) return kLongestRow;
  // Far enough past a buffer that what overflows holds some of the best k.
  if (is_long) return d.log_between(kLongRow + kLongRow / 4, full ? kLongestRow : 2 * kLongRow);
  if (theme == Theme::many_ties && d.chance(0.7)) return d.between(4 * kRealK, 5 * kRealK);
  if (d.chance(0.35)) return d.one_of({0, 1, k - 1, k, k + 1, k + 1});
  if (d.chance(0.25)) return (int64_t{32} << d.between(0, full ? 8 : 7)) + d.between(-1, 1);
  return k + d.log_between(1, full ? 12000 : 4000);
}

bool has_short_windows(const TopkArgs& args) {
  for (int64_t row = 0; args.expand > 1 && row < args.tokens(); ++row) {
    if (args.lengths.integer(row) * args.expand < args.open_group(row).begin) return true;
  }
  return false;
}

bool has_infinite_scores(const TopkArgs& args) {
  for (int64_t row = 0; row < args.tokens(); ++row) {
    if (!args.is_finite(row)) return true;
  }
  return false;
}

}  // namespace

SettingRows<TopkSpec, TopkArgs> TopkSpec::settings() {
  using S = TopkSpec;
  using A = TopkArgs;
  SettingRows<S, A> table;
  table.add(Setting::integer("k", 1, limits::kRequests)).classes(size_classes::kTopK).read(&A::k);
  table.add(Setting::integer("tokens", 0, limits::kTokens)).classes(size_classes::kTokens).read(&A::tokens);
  table.add(Setting::integer("length", 0, limits::kTokens))
      .classes({1, 1025, 16385, 32769})
      .read([](const A& a) { return integers_of(a.lengths); });
  table.add(Setting::flag("long_rows")).read([](const A& a) {
    return std::ranges::any_of(integers_of(a.lengths), [](int64_t length) { return length > kLongRow; });
  });
  table.add(Setting::flag("starts")).member(&S::starts).input().chance(0.4).shown();
  table.add(Setting::choice("transform", {"none", "offsets", "page_table"}, "none"))
      .member(&S::transform)
      .read([](const A& a) {
        return a.offsets ? Transform::offsets : a.page_table ? Transform::page_table : Transform::none;
      })
      .weights({{"none", 2}, {"offsets", 1}, {"page_table", 1}})
      .shown();
  table.add(Setting::flag("infinite_scores")).member(&S::infinite_scores).read(has_infinite_scores);
  table.add(Setting::choice("family", kScoresNames)).member(&S::family).shrinks_to("normal");
  table.add(Setting::opt_in(Setting::choice("dtype", {"f32", "bf16"}, "f32"), "f32"))
      .member(&S::dtype)
      .read([](const A& a) { return a.logits.dtype; })
      .weights({{"f32", 4}, {"bf16", 1}})
      .shown();
  table.add(Setting::opt_in(Setting::integer("expand", 1, A::kMostExpansion, 1), int64_t{1}))
      .member(&S::expand)
      .read(&A::expand)
      .chance(0.2, [](Draw& d) -> Value { return d.one_of({4, 4, 2, 3, 16}); })
      .shown();
  table.add(Setting::opt_in(Setting::flag("short_windows"), false))
      .member(&S::short_windows)
      .read(has_short_windows);
  table.add_index_dtype().member(&S::index_dtype).weights({{"i32", 4}, {"i64", 1}});
  return table;
}

TopkSpec TopkSpec::draw(Draw& d, const DrawContext& context) {
  const Theme theme = theme_of(context);
  TopkSpec s;
  s.seed = d.bits();
  s.k = d.integer("k", [&] {
    if (theme != Theme::any || d.chance(context.size == Size::full ? 0.5 : 0.1)) return kRealK;
    return d.chance(0.5) ? int64_t{1} << d.between(0, 10) : d.log_between(1, 3000);
  });
  s.draw_rows(d, context, theme);
  s.spare_columns = d.one_of({0, 0, 1, 3, 70});
  settings_of<TopkSpec>().draw(s, d, context);
  const int64_t widest = (std::max(s.k, most_keys(s.rows)) + kMostLaterGroups + 1) * s.expand;
  if (s.expand > 1 && (widest > kLeastSlots || std::ssize(s.rows) * widest > most_expanded(d, context)))
    d.rule_out("expand");
  s.short_windows = d.flag_if(s.expand > 1 && !s.rows.empty(), "short_windows", 0.4);
  s.draw_values(d, context, theme);
  return s;
}

void TopkSpec::draw_rows(Draw& d, const DrawContext& context, Theme theme) {
  const bool full = context.size == Size::full;
  const bool themed = theme != Theme::any && theme != Theme::many_ties;
  const bool long_rows = d.flag("long_rows", themed ? 1 : full ? 0.4 : 0.02);
  const int64_t tokens = d.integer("tokens", [&]() -> int64_t {
    if (theme == Theme::crowded_batch) return 33;  // some kernels change their method past 32 rows
    if (is_empty_case(context) && !long_rows) return 0;
    return long_rows ? d.between(1, full ? 40 : 4) : d.log_between(1, full ? 600 : 24);
  });
  const int64_t first_long = d.between(0, tokens - 1);
  for (int64_t id = 0; id < tokens; ++id) {
    const bool is_long = long_rows && (id == first_long || d.chance(theme == Theme::longest_row ? 0 : 0.5));
    rows.push_back({id, 1, d.integer("length", [&] { return propose_length(d, theme, k, is_long, full); })});
  }
  d.require("long_rows", most_keys(rows) > kLongRow);
  if (tokens * std::max(k, most_keys(rows)) > kMostScores) d.rule_out("tokens");
}

void TopkSpec::draw_values(Draw& d, const DrawContext& context, Theme theme) {
  constexpr double kSurely = 1e9;
  const bool crowded = theme == Theme::crowded_bin || theme == Theme::crowded_batch;
  family = enum_named<Scores>("family",
                              d.choice("family", {{"normal", 2},
                                                  {"clustered", crowded ? kSurely : 2},
                                                  {"ties", theme == Theme::many_ties ? kSurely : 2},
                                                  {"zeros", 1},
                                                  {"extreme", 1},
                                                  {"sorted", 1}}),
                              kScoresNames);
  placement = PlacementSpec::draw(d, context);
  const Contract& contract = context.contract;
  infinite_scores = d.flag("infinite_scores", theme == Theme::any ? 0.25 : 0);
  // A promise is likeliest to break among ties.
  if (family == Scores::ties && contract.repeatable && d.allowed().allows("calls", "twice") &&
      (theme == Theme::many_ties || d.chance(0.3))) {
    placement.calls = Calls::twice;
  }
}

std::vector<TopkSpec> TopkSpec::shrinks() const {
  using S = TopkSpec;
  Shrinks<S> shrinks(*this);
  const int64_t tokens = std::ssize(rows);
  for (int64_t run = tokens / 2; run > 0; run /= 2) {
    for (int64_t first = 0; first + run <= tokens; first += run)
      shrinks.change([&](S& s) { s.rows.erase(s.rows.begin() + first, s.rows.begin() + first + run); });
  }
  settings_of<S>().shrink(shrinks);
  shrinks.part(&S::placement);
  shrinks.set(&S::spare_columns, 0);
  for (int64_t i = 0; i < tokens; ++i)
    shrinks.lower(rows[i].keys, 0, [i](S& s, int64_t length) { s.rows[i].keys = length; });
  shrinks.lower(&S::k, 1);
  shrinks.lower_to(&S::expand, {2});
  return shrinks.take();
}

KeyedRandom TopkSpec::random_of(const RequestSpec& row) const { return KeyedRandom(seed)[row.id]; }

int64_t TopkSpec::start_of(const RequestSpec& row) const {
  return starts ? random_of(row)("start").below(300) : 0;
}

// The open group has any size, and is often empty or nearly whole.
int64_t TopkSpec::position_of(const RequestSpec& row) const {
  const KeyedRandom random = random_of(row)("position");
  const int64_t later = short_windows && (row.id == 0 || random("later").chance(0.5))
                            ? 1 + random("groups").below(kMostLaterGroups)
                            : 0;
  const int64_t open = random("edge").chance(0.4) ? random.below(2) * (expand - 1) : random.below(expand);
  return std::max<int64_t>((row.keys + later) * expand + open - 1, 0);
}

// `style` picks among the variants of the family, by row. `share` is the part of the row that is chosen.
double TopkSpec::score(int64_t style, double share, double along, KeyedRandom n) const {
  const double sign = n[1].chance(0.5) ? 1 : -1;
  switch (family) {
    case Scores::clustered:  // in one bin of a first pass over 8 bits of fp16, and of ever finer ones
      return style == 3 ? -1 - n.uniform(0, 0.245)
                        : 1 + n.uniform(0, std::array{0.2449, 0x1p-9, 0x1p-15}[style]);
    case Scores::ties:  // a few winners above one value, a few levels, or nothing but one value
      if (style == 2) return std::round(n.normal()) / 4;
      if (style < 2 && n[2].chance(std::min(share, 1.0) / 20)) return n.uniform(1, 9);
      return style == 0 ? 0 : 0.7;
    case Scores::zeros:  // the cut falls among zeros of both signs, or among negative scores
      if (style == 0) return -std::abs(n.normal());
      return n[2].chance(share / 2) ? std::abs(n.normal()) : n[3].chance(share) ? sign * 0.0 : -n.uniform();
    case Scores::extreme:  // every exponent, or only those that fp16 cannot hold
      return sign * std::exp2(n.uniform(style == 1 ? 16 : -149, style == 0 ? -24 : 127.99));
    case Scores::sorted: return (style % 2 == 0 ? along : -along) + (style < 2 ? 0 : 1e-3 * n.normal());
    default: return n.normal() * std::array{1.0, 1.0, 0.01, 40.0}[style];
  }
}

std::vector<double> TopkSpec::scores_of(const RequestSpec& row) const {
  const KeyedRandom random = random_of(row);
  const KeyedRandom each = random("score");
  const int64_t style = random("style").below(4);
  const double share = static_cast<double>(k) / static_cast<double>(std::max<int64_t>(row.keys, 1));
  // In half of the rows there are too few finite scores, and -inf must be chosen.
  const double masked = random("masked").chance(0.5) ? 0.1 : 1 - std::min(share, 1.0) / 2;
  std::vector<double> scores(row.keys);
  for (int64_t j = 0; j < row.keys; ++j) {
    scores[j] = score(style, share, static_cast<double>(j) / 1024, each[j]);
    if (infinite_scores && each[j][4].chance(masked)) scores[j] = -kInfinity;
    if (infinite_scores && style == 3 && each[j][5].chance(share / 4)) scores[j] = kInfinity;
  }
  return scores;
}

// Rows come in requests of a few. A request's slots are distinct, and neither ordered nor small.
void TopkSpec::add_page_table(Tensors& inputs, const Contract& contract) const {
  std::vector<int64_t> cu_seqlens_q{0};
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    if (random_of(rows[i])("idle").chance(0.1)) cu_seqlens_q.push_back(cu_seqlens_q.back());
    if (i + 1 == std::ssize(rows) || random_of(rows[i])("last").chance(0.4)) cu_seqlens_q.push_back(i + 1);
  }
  const int64_t batch = std::ssize(cu_seqlens_q) - 1;
  int64_t context = 0;
  for (const RequestSpec& row : rows)
    context = std::max(context, expand > 1 ? position_of(row) + 1 : row.keys);
  const Tensor table =
      placement.poisoned("page_table", index_dtype, {batch, context + spare_columns}, contract);
  for (int64_t b = 0; b < batch; ++b) {
    const KeyedRandom random = KeyedRandom(seed)("slots")[b];
    const int64_t slots = random("wide").chance(0.3) ? int64_t{1} << 31 : kLeastSlots;
    const int64_t step = 2 * random("step").below(slots / 2) + 1;  // odd, so no slot repeats
    const auto write = [&](TokenRange range) {
      for (int64_t j = range.begin; j < range.end; ++j)
        table.write(table.at(b, j), static_cast<double>((random.below(slots) + j * step) % slots));
    };
    int64_t used = 0;
    for (int64_t i = cu_seqlens_q[b]; i < cu_seqlens_q[b + 1]; ++i) {
      used = std::max(used, rows[i].keys);
      const int64_t end = position_of(rows[i]) + 1;
      write({end - end % expand, end});
    }
    write({0, used * expand});
  }
  inputs["page_table"] = table;
  inputs["cu_seqlens_q"] = Tensor::of(index_dtype, cu_seqlens_q);
}

Case TopkSpec::build(const Contract& contract) const {
  std::vector<int64_t> lengths, firsts, offsets, positions;
  int64_t columns = 0;
  for (const RequestSpec& row : rows) {
    lengths.push_back(row.keys);
    firsts.push_back(start_of(row));
    positions.push_back(position_of(row));
    offsets.push_back(random_of(row)("offset").below(int64_t{1} << (row.id % 2 == 0 ? 12 : 30)));
    columns = std::max(columns, start_of(row) + row.keys);
  }
  const Tensor logits =
      placement.poisoned("logits", dtype, {std::ssize(rows), columns + spare_columns}, contract);
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    const Tensor window = logits.select(0, i).slice(0, firsts[i], firsts[i] + lengths[i]);
    window.write_row(window.data, scores_of(rows[i]).data());
  }
  Case c{.params = {{"k", k}}, .inputs = {{"logits", logits}, {"lengths", Tensor::of(index_dtype, lengths)}}};
  if (expand > 1) {
    c.params["expand"] = expand;
    c.inputs["positions"] = Tensor::of(index_dtype, positions);
  }
  if (starts) c.inputs["starts"] = Tensor::of(index_dtype, firsts);
  if (transform == Transform::offsets) c.inputs["offsets"] = Tensor::of(index_dtype, offsets);
  if (transform == Transform::page_table) add_page_table(c.inputs, contract);
  return c;
}

}  // namespace attncheck
