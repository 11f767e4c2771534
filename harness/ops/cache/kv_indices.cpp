#include <algorithm>

#include "core/limits.h"
#include "core/speculative/tree_limits.h"
#include "harness/generate/batch_spec.h"
#include "harness/generate/shuffle.h"
#include "harness/ops/define.h"
#include "reference/cache/kv_indices.h"
#include "reference/exact.h"

namespace attncheck {
namespace {

using reference::put;

// Some columns of a request's row.
struct Stretch {
  int64_t request;
  int64_t first;
  int64_t count;
};

// The inputs of both operations, with slots in these stretches and poison elsewhere.
Tensors request_table(const BatchSpec& batch, const std::vector<Stretch>& stretches,
                      const Contract& contract) {
  const KeyedRandom random(batch.seed);
  int64_t context = 0;
  for (const Stretch& stretch : stretches) context = std::max(context, stretch.first + stretch.count);
  if (random("wider").chance(0.6)) context += 1 + random("context").below(9);

  const int64_t rows = batch.size() + 1 + random("rows").below(2);
  std::vector<int64_t> row_of = random_order(rows, random("order"));
  std::iter_swap(row_of.begin(), std::max_element(row_of.begin(), row_of.end()));  // the last lies farthest
  row_of.resize(batch.size());
  for (int64_t b = 1; b < batch.size(); ++b) {  // the requests that pad a batch for a graph all name row 0
    if (batch.length(b) <= 1 && random("padded").chance(0.5)) row_of[b] = 0;
  }

  const Tensor table = batch.placement.poisoned("req_to_token", DType::i32, {rows, context}, contract);
  for (const auto [b, first, count] : stretches) {
    const KeyedRandom row = batch.random(b)("slots");
    for (int64_t column = first; column < first + count; ++column)
      put(table, row[column].below(int64_t{1} << 30), row_of[b], column);
  }
  return {{"req_to_token", table},
          {"req_pool_indices", Tensor::of(DType::i32, row_of)},
          {"seq_lens", batch.seq_lens()}};
}

struct KvIndicesSpec {
  BatchSpec batch;
  bool starts = false;

  bool operator==(const KvIndicesSpec&) const = default;

  static SettingRows<KvIndicesSpec, KvIndicesArgs> settings() {
    using S = KvIndicesSpec;
    SettingRows<S, KvIndicesArgs> rows;
    rows.add_part(BatchSpec::settings(), &S::batch, &KvIndicesArgs::seq_lens);
    rows.add(Setting::flag("starts")).input().member(&S::starts).chance(0.5).shown();
    return rows;
  }

  static KvIndicesSpec draw(Draw& d, const DrawContext& context) {
    KvIndicesSpec s{BatchSpec::draw(d, context)};
    settings_of<KvIndicesSpec>().draw(s, d, context);
    s.batch.draw_lengths(d, context, {});
    return s;
  }

  std::vector<KvIndicesSpec> shrinks() const {
    Shrinks<KvIndicesSpec> shrinks(*this);
    shrinks.part(&KvIndicesSpec::batch);
    settings_of<KvIndicesSpec>().shrink(shrinks);
    return shrinks.take();
  }

  Case build(const Contract& contract) const {
    std::vector<int64_t> firsts;
    std::vector<Stretch> stretches;
    for (int64_t b = 0; b < batch.size(); ++b) {
      const KeyedRandom start = batch.random(b)("start");
      firsts.push_back(starts ? start.below(start("small").chance(0.5) ? 4 : 300) : 0);
      stretches.push_back({b, firsts[b], batch.length(b)});
    }
    Case c{.inputs = request_table(batch, stretches, contract)};
    if (starts) c.inputs["starts"] = Tensor::of(DType::i32, firsts);
    return batch.with_index_types(c);
  }

  const PlacementSpec& placement() const { return batch.placement; }
};

struct DraftKvIndicesSpec {
  BatchSpec batch;
  int64_t steps = 1;
  int64_t topk = 1;
  int64_t page_size = 1;

  bool operator==(const DraftKvIndicesSpec&) const = default;

  static SettingRows<DraftKvIndicesSpec, DraftKvIndicesArgs> settings() {
    using A = DraftKvIndicesArgs;
    SettingRows<DraftKvIndicesSpec, A> rows;
    rows.add_part(BatchSpec::settings(), &DraftKvIndicesSpec::batch, &A::seq_lens);
    rows.add(Setting::integer("steps", 1, limits::kTreeSteps)).classes(size_classes::kSteps).read(&A::steps);
    rows.add(Setting::integer("topk", 1, limits::kTreeBranches)).read(&A::topk);
    rows.add(Setting::integer("page_size", 1, limits::kTokens))
        .classes(size_classes::kPageSize)
        .tile(size_classes::kPageTile)
        .read(&A::page_size);
    return rows;
  }

  static DraftKvIndicesSpec draw(Draw& d, const DrawContext& context) {
    DraftKvIndicesSpec s{BatchSpec::draw(d, context)};
    const bool few = s.batch.room(context) < 1024;
    s.steps = d.integer("steps", [&] { return few ? d.between(1, 2) : d.log_between(1, 9); });
    s.topk = d.integer("topk", [&] { return few ? d.between(1, 2) : d.log_between(1, 10); });
    s.page_size = draw_page_size(d);
    s.batch.draw_lengths(d, context,
                         {.per_token = s.steps * s.topk,
                          .per_request = s.topk * (s.steps * s.steps + 2 * s.page_size),
                          .page_size = s.page_size});
    if (s.topk * (s.steps + 2 * s.page_size) > limits::kTokens) d.rule_out("page_size");
    return s;
  }

  std::vector<DraftKvIndicesSpec> shrinks() const {
    using S = DraftKvIndicesSpec;
    Shrinks<S> shrinks(*this);
    shrinks.part(&S::batch);
    for (const auto size : {&S::steps, &S::topk, &S::page_size}) shrinks.lower(size, 1);
    return shrinks.take();
  }

  Case build(const Contract& contract) const {
    std::vector<Stretch> stretches;
    for (int64_t b = 0; b < batch.size(); ++b) {
      const int64_t length = batch.length(b);
      stretches.push_back({b, 0, length});
      for (int64_t k = 0; k < topk; ++k)
        stretches.push_back({b, length + k * branch_spacing(length, steps, page_size), steps});
    }
    return batch.with_index_types({.params = {{"steps", steps}, {"topk", topk}, {"page_size", page_size}},
                                   .inputs = request_table(batch, stretches, contract)});
  }

  const PlacementSpec& placement() const { return batch.placement; }
};

}  // namespace

struct KvIndicesOp {
  static constexpr auto kName = "kv_indices";
  using Args = KvIndicesArgs;
  using Spec = KvIndicesSpec;

  static Contract::Schema schema() {
    return {.inputs = {"req_to_token", "req_pool_indices", "seq_lens", "starts"}};
  }

  static CaseInfo describe(const Args& a, const Contract& /*contract*/) {
    return describe_batch(a.seq_lens, {{"req_to_token"}});
  }

  static constexpr auto solve = reference::kv_indices;
};

template Operation define_operation<KvIndicesOp>();

struct DraftKvIndicesOp {
  static constexpr auto kName = "draft_kv_indices";
  using Args = DraftKvIndicesArgs;
  using Spec = DraftKvIndicesSpec;

  static Contract::Schema schema() { return {.inputs = {"req_to_token", "req_pool_indices", "seq_lens"}}; }

  static CaseInfo describe(const Args& a, const Contract& /*contract*/) {
    CaseInfo info = describe_batch(a.seq_lens, {{"req_to_token"}, {"kv_indices"}});
    info.params = {{"steps", a.steps}, {"topk", a.topk}, {"page_size", a.page_size}};
    info.summary += fmt::format("; {}; topk {}; page {}", count_of(a.steps, "step"), a.topk, a.page_size);
    return info;
  }

  static constexpr auto solve = reference::draft_kv_indices;

  // What follows a row's last list is not judged, so it is given the reference's -1.
  static Tensors defined_outputs(const Args& a, const Contract& /*contract*/, Tensors outputs) {
    const Tensor indices = outputs["kv_indices"] = outputs.at("kv_indices").clone();
    const int64_t width = indices.shape[1];
    for (int64_t s = 0; s < a.steps; ++s)
      indices.select(0, s).slice(0, width - (a.steps - 1 - s) * a.batch() * a.topk, width).fill(-1);
    return outputs;
  }
};

template Operation define_operation<DraftKvIndicesOp>();

}  // namespace attncheck
