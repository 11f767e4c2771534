// Laws of `compress_kv`. They hold for the reference and for every backend.
#include "core/cache/compress_kv.h"
#include "harness/ops/chunks.h"
#include "property_tests/support/kernel_under_test.h"
#include "reference/cache/compress_kv.h"
#include "reference/codes.h"

namespace attncheck::testing {
namespace {

// Each channel is a head of one number, and each pooled token a state.
TEST(LawsOfCompressKv, PoolingIsAMergeOfStatesWithTheScoresAsLses) {
  KernelUnderTest kernel("compress_kv");
  const CaseSource source = kernel.source({"norm_weight=false", "rope_dim=0", "hadamard=false",
                                           "out_dtype=f32", "cache_format=none", "head_dim=16", "batch=2"});
  for_cases(source, 10, [&](const Case& c) {
    const Tensor out = kernel.outputs(c).at("out");
    const CompressKvArgs stored = reference::with_new_states(CompressKvArgs::read(c.inputs, c.params));
    for (const CompressKvArgs::Token& token : stored.closing_tokens()) {
      std::vector<double> x;
      std::vector<double> scores;
      const int64_t start = stored.group_start(token);
      for (int64_t j = first_live_token(start, stored.ratio, stored.overlap); j <= token.position; ++j) {
        const std::vector<double> row =
            reference::row_of(stored.state_cache, stored.state_row(token.request, j));
        const auto first = row.begin() + (stored.overlap && j >= start ? 16 : 0);
        x.insert(x.end(), first, first + 16);
        scores.insert(scores.end(), first + stored.width(), first + stored.width() + 16);
      }
      const int64_t states = std::ssize(x) / 16;
      const Case merge{"merge_states",
                       {},
                       {{"outs", tensor(DType::f32, {states, 1, 16, 1}, x)},
                        {"lses", tensor(DType::f32, {states, 1, 16}, scores)}}};
      const Tensor merged = operation_named("merge_states").reference(merge).at("out");
      const double tolerance = (kernel.is_reference() ? 1e-12 : 1e-4) * reference::amax_of(x);
      for (int64_t i = 0; i < stored.head_dim(); ++i)
        ASSERT_NEAR(out.real(token.row, i), merged.real(0, i, 0), tolerance) << "row " << token.row;
    }
  });
}

// Each call finds the state that the reference left, to which a backend's verdict holds its own.
TEST(LawsOfCompressKv, OneTokenAtATimeGivesWhatOneCallGives) {
  KernelUnderTest kernel("compress_kv", "batch-invariant");
  for_cases(kernel.source({"ratio=4", "lq=9", "batch=2", "extra_rows=false"}), 6, [&](const Case& c) {
    const Tensors whole = kernel.outputs(c);
    Case step = c;
    for (int64_t row = 0; row < 18; ++row) {
      for (const char* name : {"x", "scores", "slot_mapping"}) {
        if (c.inputs.contains(name)) step.inputs[name] = c.inputs.at(name).slice(0, row, row + 1).clone();
      }
      step.inputs["cu_seqlens_q"] = Tensor::of(c.inputs.at("seq_lens").dtype, {0, row < 9 ? 1 : 0, 1});
      step.inputs["seq_lens"] = seq_lens_before_row(c, row + 1);
      Tensors rows;
      for (const auto& [name, output] : whole) rows[name] = output.slice(0, row, row + 1).clone();
      ASSERT_TRUE(kernel.same(kernel.outputs(step), rows)) << "row " << row;
      step.inputs["state_cache"] = operation_named("compress_kv").reference(step).at("state_cache");
    }
    const Tensor at_once = operation_named("compress_kv").reference(c).at("state_cache");
    EXPECT_EQ(first_difference(step.inputs.at("state_cache"), at_once), -1);
  });
}

// Two drafts with other values are compressed first, and then rejected.
TEST(LawsOfCompressKv, RejectedDraftsNeedNoUndoing) {
  KernelUnderTest kernel("compress_kv");
  for_cases(kernel.source({"ratio=2", "lq=2", "batch=1", "padding=false"}), 6, [&](const Case& c) {
    Case drafts = c;
    drafts.inputs["x"] = Tensor::full(c.inputs.at("x").dtype, c.inputs.at("x").shape, 5);
    Case again = c;
    for (const auto& [name, output] : operation_named("compress_kv").reference(drafts)) {
      if (name != "out") again.inputs[name] = output;
    }
    EXPECT_TRUE(kernel.same(kernel.outputs(again), kernel.outputs(c)));
  });
}

}  // namespace
}  // namespace attncheck::testing
