#include "core/attention/split_plan.h"

#include "core/indices.h"

namespace attncheck {

SplitPlanArgs SplitPlanArgs::read(const Tensors& inputs, const Params& params) {
  Arguments in(inputs, params, {"cu_seqlens_q", "seq_lens"},
               {"workers", "q_tile", "kv_granularity", "max_splits", "causal"});
  SplitPlanArgs a;
  a.cu_seqlens_q = in.tensor("cu_seqlens_q", kIndexTypes, {{"B+1"}});
  expect_size("the length of cu_seqlens_q", a.cu_seqlens_q.shape[0], 1, limits::kRequests + 1);
  a.seq_lens = in.tensor("seq_lens", kIndexTypes, {{"B", a.cu_seqlens_q.shape[0] - 1}});
  a.workers = required_size(in, "workers", 1, kMostWorkers);
  a.q_tile = required_size(in, "q_tile", 1, limits::kTokens);
  a.kv_granularity = required_size(in, "kv_granularity", 1, limits::kTokens);
  a.max_splits = required_size(in, "max_splits", 1, kMostWorkers);
  a.causal = in.flag("causal", false);
  a.params = in.filled();
  return a;
}

void SplitPlanArgs::check_values() const {
  expect_offsets(cu_seqlens_q, limits::kTokens, "the largest batch");
  for (int64_t b = 0; b < batch(); ++b)
    expect_size(fmt::format("seq_lens[{}]", b), seq_lens.integer(b), 0, limits::kTokens);
  expect_size("max_splits times the number of query tiles", max_splits * tiles(), 0, kMostWorkRows);
}

int64_t SplitPlanArgs::tiles() const {
  int64_t count = 0;
  for (int64_t b = 0; b < batch(); ++b) count += ceil_div(queries(b), q_tile);
  return count;
}

std::vector<Output> SplitPlanArgs::outputs() const {
  return {{"work", DType::i32, {max_splits * tiles(), kWorkColumns}},
          {"work_indptr", DType::i32, {workers + 1}}};
}

}  // namespace attncheck
