#include "harness/ops/attention/split_plan.h"

#include <algorithm>

#include "core/limits.h"
#include "harness/generate/requests.h"
#include "harness/generate/schedule.h"
#include "harness/ops/define.h"
#include "reference/attention/split_plan.h"

namespace attncheck {
namespace {

// Caps on the rows of `work`, by Size. A far row has pages of memory to itself, so those cases have fewer.
constexpr int64_t kMostRows[] = {20000, 1000000};
constexpr int64_t kMostFarRows = 500;

// The shape of `work` depends on the lengths, so they are checked as soon as they are read.
struct CheckedPlanArgs : SplitPlanArgs {
  static CheckedPlanArgs read(const Tensors& inputs, const Params& given) {
    CheckedPlanArgs args{SplitPlanArgs::read(inputs, given)};
    args.check_values();
    return args;
  }

  std::vector<RequestSpec> requests() const {
    std::vector<RequestSpec> all;
    for (int64_t b = 0; b < batch(); ++b) all.push_back({b, queries(b), seq_lens.integer(b)});
    return all;
  }
};

struct SplitPlanSpec {
  Requests requests;
  int64_t workers = 1;
  int64_t q_tile = 1;
  int64_t kv_granularity = 1;
  int64_t max_splits = 1;
  bool causal = false;
  DType index_dtype = DType::i32;
  bool mixed_indices = false;
  PlacementSpec placement;

  bool operator==(const SplitPlanSpec&) const = default;

  static SettingRows<SplitPlanSpec, CheckedPlanArgs> settings() {
    using S = SplitPlanSpec;
    using A = CheckedPlanArgs;
    SettingRows<S, A> rows;
    rows.add(Setting::integer("workers", 1, kMostWorkers))
        .member(&S::workers)
        .read(&A::workers)
        .parameter()
        .sizes([](Draw& d, const DrawContext&) {
          return d.chance(0.4) ? d.one_of({108, 132, 264, 304}) : d.log_between(1, 600);
        });
    rows.add(Setting::integer("q_tile", 1, limits::kTokens))
        .member(&S::q_tile)
        .read(&A::q_tile)
        .parameter()
        .shown()
        .sizes([](Draw& d, const DrawContext&) {
          return d.chance(0.3) ? d.log_between(1, 200) : d.one_of({1, 16, 64, 128});
        });
    rows.add(Setting::integer("kv_granularity", 1, limits::kTokens))
        .member(&S::kv_granularity)
        .read(&A::kv_granularity)
        .parameter()
        .shown()
        .sizes([](Draw& d, const DrawContext&) {
          return d.chance(0.3) ? d.log_between(1, 300) : d.one_of({1, 16, 64, 128, 256});
        });
    rows.add(Setting::integer("max_splits", 1, kMostWorkers))
        .member(&S::max_splits)
        .read(&A::max_splits)
        .parameter()
        .shown()
        .sizes([](Draw& d, const DrawContext&) { return d.one_of({1, 2, 3, 4, 8, 16, 32, 128}); });
    rows.add(Setting::flag("causal")).member(&S::causal).read(&A::causal).parameter().shown().chance(0.5);
    rows.add_index_dtype().member(&S::index_dtype).weights({{"i32", 85}, {"i64", 15}});
    rows.add_mixed_indices().member(&S::mixed_indices).chance(0.1);
    rows.add_part(RequestSpec::settings(), kNoSpec, &A::requests);
    return rows;
  }

  int64_t propose_keys(Draw& d) const {
    if (d.chance(0.1)) return d.between(0, 2);
    const int64_t usual = d.chance(0.2) ? 1 << 20 : 4096;
    return near_edge(d, 1, std::min(usual + kv_granularity, limits::kTokens), {kv_granularity});
  }

  int64_t propose_queries(Draw& d, int64_t keys, double decode_share) const {
    if (d.chance(decode_share)) return d.one_of({1, 1, 1, 2, 5});
    if (d.chance(0.1)) return 0;
    return d.chance(0.3) ? keys : near_edge(d, 1, 8192 + q_tile, {q_tile});
  }

  static SplitPlanSpec draw(Draw& d, const DrawContext& context) {
    SplitPlanSpec s;
    s.placement = PlacementSpec::draw(d, context);
    settings_of<SplitPlanSpec>().draw(s, d, context);
    d.require("index_dtype", name_of(s.length_type()));

    // Large batches pass a warp, a block and 1,024 threads.
    const int64_t most_tiles =
        (s.placement.far > 0 ? kMostFarRows : kMostRows[static_cast<size_t>(context.size)]) / s.max_splits;
    const int64_t batch = d.integer("batch", [&] {
      if (is_empty_case(context)) return int64_t{0};
      return std::min(d.chance(0.3) ? near_edge(d, 1, 1121, {32}) : d.between(1, 8),
                      std::max<int64_t>(most_tiles, 1));
    });
    const double decode_share = static_cast<double>(d.between(0, 2)) / 2;
    s.requests = draw_requests(
        d, batch, [&](int64_t /*id*/) { return s.propose_keys(d); },
        [&](int64_t /*id*/, int64_t keys) {
          const int64_t most = d.allowed().allows("lq_above_lk", true) ? limits::kTokens : keys;
          return std::min({s.propose_queries(d, keys, decode_share), most,
                           std::max<int64_t>(most_tiles / batch, 1) * s.q_tile});
        });
    d.require("lq_above_lk", has_more_queries_than_keys(s.requests));
    int64_t tokens = 0;
    int64_t tiles = 0;
    for (const RequestSpec& request : s.requests) {
      tokens += request.queries;
      tiles += ceil_div(request.queries, s.q_tile);
    }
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
    shrinks.set_each(&S::requests, fewer_requests(requests));
    for (const auto size : {&S::workers, &S::max_splits}) shrinks.lower(size, 1);
    shrinks.set_each(&S::requests, shorter_requests(requests, /*keys_cover_queries=*/false));
    shrinks.lower(&S::kv_granularity, 1);
    if (requests.size() == 1 && requests[0].queries <= 2 * q_tile)
      shrinks.lower(&S::q_tile, ceil_div(q_tile, 2));
    settings_of<S>().shrink(shrinks);
    shrinks.part(&S::placement);
    return shrinks.take();
  }

  DType length_type() const { return (index_dtype == DType::i32) != mixed_indices ? DType::i32 : DType::i64; }

  Case build(const Contract& /*contract*/) const {
    Case c{.inputs = {{"cu_seqlens_q", Tensor::of(index_dtype, offsets_of(requests, &RequestSpec::queries))},
                      {"seq_lens", Tensor::of(length_type(), lengths_of(requests, &RequestSpec::keys))}}};
    settings_of<SplitPlanSpec>().add_params(*this, c.params);
    return c;
  }
};

}  // namespace

struct SplitPlanOp {
  static constexpr auto kName = "split_plan";
  using Args = CheckedPlanArgs;
  using Spec = SplitPlanSpec;

  static Contract::Schema schema() { return {.inputs = {"cu_seqlens_q", "seq_lens"}}; }

  static CaseInfo describe(const Args& a, const Contract& /*contract*/) {
    return {.summary = fmt::format("{}: {}, up to {}; {}", count_of(a.batch(), "request"),
                                   count_of(a.cu_seqlens_q.integer(a.batch()), "query", "queries"),
                                   count_of(most_keys(a.requests()), "key"), count_of(a.workers, "worker")),
            .far = {{"work"}}};
  }

  static Tensors solve(const Args& a) { return reference::split_plan(a); }

  static Verdict judge(const Args& a, const Contract& /*contract*/, const Tensors& actual) {
    return judge_plan(a, actual.at("work_indptr"), actual.at("work"));
  }

  static Tensors defined_outputs(const Args& /*args*/, const Contract& /*contract*/, const Tensors& actual) {
    const Tensor& offsets = actual.at("work_indptr");
    const Tensor work = actual.at("work").clone();
    const int64_t rows = work.shape[0];
    work.slice(0, std::clamp<int64_t>(offsets.integer(offsets.shape[0] - 1), 0, rows), rows).fill(-1);
    return {{"work_indptr", offsets}, {"work", work}};
  }

  // The same shapes with other lengths, after which a planner that keeps its last plan is wrong.
  static Case warm_up_case(Case c, const Args& a) {
    const Tensor lengths = c.inputs["seq_lens"] = a.seq_lens.clone();
    for (int64_t b = 0; b < lengths.shape[0]; ++b)
      lengths.write(lengths.at(b),
                    static_cast<double>(std::min(2 * lengths.integer(b) + 1, limits::kTokens)));
    return c;
  }
};

template Operation define_operation<SplitPlanOp>();

}  // namespace attncheck
