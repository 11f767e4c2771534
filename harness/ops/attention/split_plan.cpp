#include "harness/ops/attention/split_plan.h"

#include <algorithm>

#include "core/limits.h"
#include "harness/generate/generator.h"
#include "harness/generate/placement_spec.h"
#include "reference/attention/split_plan.h"

namespace attncheck {
namespace {

// Caps on the rows of `work`, by Size. A far row has pages of memory to itself, so those cases have fewer.
constexpr int64_t kMostRows[] = {20000, 1000000};
constexpr int64_t kMostFarRows = 500;

SplitPlanArgs plan_args(const Case& c) {
  SplitPlanArgs args = SplitPlanArgs::read(c.inputs, c.params);
  args.check_values();
  return args;
}

std::vector<Output> plan_outputs(const Case& c, const Contract& /*contract*/) {
  return plan_args(c).outputs();
}

CaseInfo validate_plan(const Case& c, const Contract& /*contract*/) {
  const SplitPlanArgs a = plan_args(c);
  SettingValues setting_values{{"index_dtype", name_of(a.cu_seqlens_q.dtype)},
                               {"index_dtype", name_of(a.seq_lens.dtype)},
                               {"mixed_indices", a.cu_seqlens_q.dtype != a.seq_lens.dtype},
                               {"batch", a.batch()}};
  setting_values.insert(setting_values.end(), a.params.begin(), a.params.end());
  bool above = false;
  int64_t longest = 0;
  for (int64_t b = 0; b < a.batch(); ++b) {
    setting_values.emplace_back("lq", a.queries(b));
    setting_values.emplace_back("lk", a.seq_lens.integer(b));
    above = above || a.queries(b) > a.seq_lens.integer(b);
    longest = std::max(longest, a.seq_lens.integer(b));
  }
  setting_values.emplace_back("lq_above_lk", above);
  const std::string summary = fmt::format(
      "{}: {}, up to {}; {}; q_tile {}; kv_granularity {}; max_splits {}{}", count_of(a.batch(), "request"),
      count_of(a.cu_seqlens_q.integer(a.batch()), "query", "queries"), count_of(longest, "key"),
      count_of(a.workers, "worker"), a.q_tile, a.kv_granularity, a.max_splits, a.causal ? "; causal" : "");
  return {a.params, a.outputs(), setting_values, {}, summary};
}

Tensors solve_plan(const Case& c) { return reference::split_plan(plan_args(c)); }

Verdict plan_verdict(const Case& c, const Contract& /*contract*/, const Tensors& actual) {
  return judge_plan(plan_args(c), actual.at("work_indptr"), actual.at("work"));
}

Tensors defined_plan(const Case& /*c*/, const Contract& /*contract*/, const Tensors& actual) {
  const Tensor& offsets = actual.at("work_indptr");
  const Tensor work = actual.at("work").clone();
  const int64_t rows = work.shape[0];
  work.slice(0, std::clamp<int64_t>(offsets.integer(offsets.shape[0] - 1), 0, rows), rows).fill(-1);
  return {{"work_indptr", offsets}, {"work", work}};
}

// The same shapes with other lengths, after which a planner that keeps its last plan is wrong.
Case warm_up_case(Case c) {
  const Tensor lengths = c.inputs["seq_lens"] = c.inputs.at("seq_lens").clone();
  for (int64_t b = 0; b < lengths.shape[0]; ++b)
    lengths.write(lengths.at(b), static_cast<double>(std::min(2 * lengths.integer(b) + 1, limits::kTokens)));
  return c;
}

struct SplitPlanSpec {
  struct Lengths {
    int64_t queries;
    int64_t keys;

    bool operator==(const Lengths&) const = default;
  };

  std::vector<Lengths> requests;
  int64_t workers = 1;
  int64_t q_tile = 1;
  int64_t kv_granularity = 1;
  int64_t max_splits = 1;
  bool causal = false;
  DType index_dtype = DType::i32;
  bool mixed_indices = false;
  PlacementSpec placement;

  bool operator==(const SplitPlanSpec&) const = default;

  // Half the time within one of a multiple of `unit`.
  static int64_t length(Draw& d, int64_t unit, int64_t most) {
    const int64_t drawn = d.log_between(1, most);
    return d.chance(0.5) ? drawn : std::min(round_up(drawn, unit) + d.between(-1, 1), limits::kTokens);
  }

  Lengths draw_request(Draw& d, double decode_share, int64_t most_tiles) const {
    const int64_t keys = d.integer("lk", [&] {
      return d.chance(0.1) ? d.between(0, 2) : length(d, kv_granularity, d.chance(0.2) ? 1 << 20 : 4096);
    });
    const int64_t queries = d.integer("lq", [&] {
      const int64_t drawn = d.chance(decode_share) ? d.one_of({1, 1, 1, 2, 5})
                            : d.chance(0.1)        ? 0
                            : d.chance(0.3)        ? keys
                                                   : length(d, q_tile, 8192);
      const int64_t most = d.allowed().allows("lq_above_lk", true) ? limits::kTokens : keys;
      return std::min({drawn, most, most_tiles * q_tile});
    });
    return {queries, keys};
  }

  static SplitPlanSpec draw(Draw& d, const DrawContext& context) {
    SplitPlanSpec s;
    s.placement = PlacementSpec::draw(d, context);
    s.workers = d.integer(
        "workers", [&] { return d.chance(0.4) ? d.one_of({108, 132, 264, 304}) : d.log_between(1, 600); });
    s.q_tile = d.integer("q_tile",
                         [&] { return d.chance(0.3) ? d.log_between(1, 200) : d.one_of({1, 16, 64, 128}); });
    s.kv_granularity = d.integer("kv_granularity", [&] {
      return d.chance(0.3) ? d.log_between(1, 300) : d.one_of({1, 16, 64, 128, 256});
    });
    s.max_splits = d.integer("max_splits", [&] { return d.one_of({1, 2, 3, 4, 8, 16, 32, 128}); });
    s.causal = d.flag("causal", 0.5);
    s.index_dtype = dtype_named(d.choice("index_dtype", {{"i32", 85}, {"i64", 15}}));
    s.mixed_indices = d.flag("mixed_indices", 0.1);
    d.require("index_dtype", name_of(s.length_type()));

    // Large batches pass a warp, a block and 1,024 threads.
    const int64_t most_tiles =
        (s.placement.far > 0 ? kMostFarRows : kMostRows[static_cast<size_t>(context.size)]) / s.max_splits;
    const int64_t batch = d.integer("batch", [&] {
      if (context.index % 100 == 50) return int64_t{0};
      return std::min(d.chance(0.3) ? length(d, 32, 1100) : d.between(1, 8),
                      std::max<int64_t>(most_tiles, 1));
    });
    const double decode_share = static_cast<double>(d.between(0, 2)) / 2;
    bool above = false;
    int64_t tokens = 0;
    int64_t tiles = 0;
    for (int64_t b = 0; b < batch; ++b) {
      const auto [queries, keys] =
          s.requests.emplace_back(s.draw_request(d, decode_share, std::max<int64_t>(most_tiles / batch, 1)));
      above = above || queries > keys;
      tokens += queries;
      tiles += ceil_div(queries, s.q_tile);
    }
    d.require("lq_above_lk", above);
    if (tokens > limits::kTokens || tiles > kMostWorkRows / s.max_splits)
      d.rule_out("at most 2^26 queries and 2^24 rows of work");
    if (s.placement.far > 0 && tiles * s.max_splits > kMostRows[0]) {  // pins have taken it there
      s.placement.far = 0;
      d.require("far_offsets", false);
    }
    return s;
  }

  std::vector<SplitPlanSpec> shrinks() const {
    using S = SplitPlanSpec;
    Shrinks<S> shrinks(*this);
    const int64_t batch = std::ssize(requests);
    shrinks.lower(batch, 1, [](S& s, int64_t kept) { s.requests.resize(kept); });
    shrinks.lower(batch, 1,
                  [](S& s, int64_t kept) { s.requests.erase(s.requests.begin(), s.requests.end() - kept); });
    for (const auto size : {&S::workers, &S::max_splits}) shrinks.lower(size, 1);
    constexpr int64_t kShrunkRequests = 16;  // each step copies the batch
    for (int64_t b = 0; b < std::min(batch, kShrunkRequests); ++b) {
      if (batch > 2) shrinks.change([b](S& s) { s.requests.erase(s.requests.begin() + b); });
      for (const auto size : {&Lengths::queries, &Lengths::keys})
        shrinks.lower(requests[b].*size, 1, [b, size](S& s, int64_t value) { s.requests[b].*size = value; });
    }
    shrinks.lower(&S::kv_granularity, 1);
    if (batch == 1 && requests[0].queries <= 2 * q_tile) shrinks.lower(&S::q_tile, ceil_div(q_tile, 2));
    for (const auto flag : {&S::causal, &S::mixed_indices}) shrinks.set(flag, false);
    shrinks.set(&S::index_dtype, DType::i32);
    for (const PlacementSpec& simpler : placement.shrinks()) shrinks.set(&S::placement, simpler);
    return shrinks.take();
  }

  DType length_type() const { return (index_dtype == DType::i32) != mixed_indices ? DType::i32 : DType::i64; }

  Case build(const Contract& contract) const {
    std::vector<int64_t> offsets{0};
    std::vector<int64_t> lengths;
    for (const auto [queries, keys] : requests) {
      offsets.push_back(offsets.back() + queries);
      lengths.push_back(keys);
    }
    Case c{.op = "split_plan",
           .params = {{"workers", workers},
                      {"q_tile", q_tile},
                      {"kv_granularity", kv_granularity},
                      {"max_splits", max_splits},
                      {"causal", causal}},
           .inputs = {{"cu_seqlens_q", Tensor::of(index_dtype, offsets)},
                      {"seq_lens", Tensor::of(length_type(), lengths)}}};
    placement.apply(c, validate_plan(c, contract), {{}, {{"work"}}}, contract);
    return c;
  }

  SettingValues setting_values() const { return placement.setting_values(); }
};

}  // namespace

Operation split_plan_operation() {
  return {
      .name = "split_plan",
      .schema = {.settings = with_placement_settings(
                     {Setting::choice("index_dtype", names_of(kIndexTypes)),
                      Setting::opt_in(Setting::flag("mixed_indices"), false),
                      Setting::integer("batch", 0, limits::kRequests),
                      Setting::integer("lq", 0, limits::kTokens), Setting::integer("lk", 0, limits::kTokens),
                      Setting::integer("workers", 1, kMostWorkers),
                      Setting::integer("q_tile", 1, limits::kTokens),
                      Setting::integer("kv_granularity", 1, limits::kTokens),
                      Setting::integer("max_splits", 1, kMostWorkers), Setting::flag("causal"),
                      Setting::flag("lq_above_lk")},
                     {"once", "twice", "after_other"}),
                 .inputs = {"cu_seqlens_q", "seq_lens"}},
      .outputs = plan_outputs,
      .validate = validate_plan,
      .reference = solve_plan,
      .judge = plan_verdict,
      .generator = generator_of<SplitPlanSpec>,
      .defined_outputs = defined_plan,
      .warm_up_case = warm_up_case};
}

}  // namespace attncheck
