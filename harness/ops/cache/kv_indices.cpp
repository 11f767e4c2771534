#include "harness/ops/cache/kv_indices.h"

#include <algorithm>

#include "core/limits.h"
#include "core/speculative/tree_limits.h"
#include "harness/generate/batch_spec.h"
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
    if (batch.requests[b].length <= 1 && random("padded").chance(0.5)) row_of[b] = 0;
  }

  const Tensor table = batch.unused("req_to_token", DType::i32, {rows, context}, contract);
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
  using Args = KvIndicesArgs;

  BatchSpec batch;
  bool starts = false;

  bool operator==(const KvIndicesSpec&) const = default;

  static Tensors solve(const Args& a) { return reference::kv_indices(a); }

  static CaseInfo describe(const Args& a) {
    CaseInfo info = batch_info(a.seq_lens);
    info.setting_values.emplace_back("starts", a.starts.has_value());
    if (a.starts) info.summary += "; starts";
    return info;
  }

  static KvIndicesSpec draw(Draw& d, const DrawContext& context) {
    KvIndicesSpec s{BatchSpec::draw(d, context), d.flag("starts", 0.5)};
    s.batch.draw_lengths(d, context, {});
    return s;
  }

  std::vector<KvIndicesSpec> shrinks() const {
    Shrinks<KvIndicesSpec> shrinks(*this);
    for (const BatchSpec& simpler : batch.shrinks()) shrinks.set(&KvIndicesSpec::batch, simpler);
    shrinks.set(&KvIndicesSpec::starts, false);
    return shrinks.take();
  }

  Case build(const Contract& contract) const {
    std::vector<int64_t> firsts;
    std::vector<Stretch> stretches;
    for (int64_t b = 0; b < batch.size(); ++b) {
      const KeyedRandom start = batch.random(b)("start");
      firsts.push_back(starts ? start.below(start("small").chance(0.5) ? 4 : 300) : 0);
      stretches.push_back({b, firsts[b], batch.requests[b].length});
    }
    Case c{.op = "kv_indices", .inputs = request_table(batch, stretches, contract)};
    if (starts) c.inputs["starts"] = Tensor::of(DType::i32, firsts);
    return batch.finish(c, {{"req_to_token"}}, contract);
  }

  SettingValues setting_values() const { return batch.placement.setting_values(); }
};

struct DraftKvIndicesSpec {
  using Args = DraftKvIndicesArgs;

  BatchSpec batch;
  int64_t steps = 1;
  int64_t topk = 1;
  int64_t page_size = 1;

  bool operator==(const DraftKvIndicesSpec&) const = default;

  static Tensors solve(const Args& a) { return reference::draft_kv_indices(a); }

  // What follows a row's last list is not judged, so it is given the reference's -1.
  static Tensors judged(const Args& a, Tensors outputs) {
    const Tensor indices = outputs["kv_indices"] = outputs.at("kv_indices").clone();
    const int64_t width = indices.shape[1];
    for (int64_t s = 0; s < a.steps; ++s)
      indices.select(0, s).slice(0, width - (a.steps - 1 - s) * a.batch() * a.topk, width).fill(-1);
    return outputs;
  }

  static CaseInfo describe(const Args& a) {
    CaseInfo info = batch_info(a.seq_lens);
    info.params = {{"steps", a.steps}, {"topk", a.topk}, {"page_size", a.page_size}};
    info.setting_values.insert(info.setting_values.end(), info.params.begin(), info.params.end());
    info.summary += fmt::format("; {}; topk {}; page {}", count_of(a.steps, "step"), a.topk, a.page_size);
    return info;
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
    for (const BatchSpec& simpler : batch.shrinks()) shrinks.set(&S::batch, simpler);
    for (const auto size : {&S::steps, &S::topk, &S::page_size}) shrinks.lower(size, 1);
    return shrinks.take();
  }

  Case build(const Contract& contract) const {
    std::vector<Stretch> stretches;
    for (int64_t b = 0; b < batch.size(); ++b) {
      const int64_t length = batch.requests[b].length;
      stretches.push_back({b, 0, length});
      for (int64_t k = 0; k < topk; ++k)
        stretches.push_back({b, length + k * branch_spacing(length, steps, page_size), steps});
    }
    return batch.finish({.op = "draft_kv_indices",
                         .params = {{"steps", steps}, {"topk", topk}, {"page_size", page_size}},
                         .inputs = request_table(batch, stretches, contract)},
                        {{"req_to_token"}, {"kv_indices"}}, contract);
  }

  SettingValues setting_values() const { return batch.placement.setting_values(); }
};

}  // namespace

Operation kv_indices_operation() {
  return exact_operation<KvIndicesSpec>(
      "kv_indices", batch_schema({Setting::integer("lk", 0, limits::kTokens), Setting::flag("starts")},
                                 {"req_to_token", "req_pool_indices", "seq_lens", "starts"}, true));
}

Operation draft_kv_indices_operation() {
  return exact_operation<DraftKvIndicesSpec>(
      "draft_kv_indices", batch_schema({Setting::integer("lk", 0, limits::kTokens),
                                        Setting::integer("steps", 1, limits::kTreeSteps),
                                        Setting::integer("topk", 1, limits::kTreeBranches),
                                        Setting::integer("page_size", 1, limits::kTokens)},
                                       {"req_to_token", "req_pool_indices", "seq_lens"}, true));
}

}  // namespace attncheck
