// The forms that a backend runs in its general kernel, where a default run seldom goes.
#include "property_tests/support/kernel_under_test.h"

namespace attncheck::testing {
namespace {

void expect_general_cases_pass(const std::string& options, const Names& settings, int64_t count) {
  const KernelUnderTest kernel("attention", options);
  Backend backend(options.empty() ? subject() : subject() + ":" + options);
  const CaseSource source = kernel.source(settings);
  for_cases(source, count, [&](const Case& c) {
    const Verdict verdict = CaseCheck(c, source.contract).run(backend.kernel_fn());
    EXPECT_FALSE(verdict.failed() || verdict.outcome == Outcome::skip) << verdict.detail;
  });
}

// A block's first key moves with the queries that share the block, and a list's length with the request's.
TEST(AgreementInChunks, HoldsInTheGeneralKernel) {
  const std::vector<Names> forms{{"kv_format=q8_0", "window_left=100"},
                                 {"chunk=50"},
                                 {"spans=true", "window_left=20"},
                                 {"chosen=true", "chosen_block=3"},
                                 {"chosen=true", "chosen_block=150"}};
  for (Names settings : forms) {
    settings.insert(settings.end(), {"calls=chunked", "causal=true", "lq=70", "lk=200", "batch=1",
                                     "kv_heads=1", "group=1", "head_dim=32"});
    expect_general_cases_pass("batch-invariant", settings, 2);
  }
}

TEST(AgreementOfScaledCaches, HoldsWhereABlockTakesSeveralKvHeads) {
  for (const char* heads : {"kv_heads=2", "kv_heads=4"}) {
    for (const char* format : {"kv_format=token", "kv_format=nvfp4"})
      expect_general_cases_pass("", {heads, format, "layout=NHD", "lq=2", "lk=150", "batch=2", "group=3"}, 3);
  }
}

// The low half of each of these int64 entries is a valid index, or the wrong one.
TEST(AgreementOfKeyRules, HoldsForEntriesBeyond32Bits) {
  constexpr int64_t kHigh = int64_t{1} << 32;
  const Tensor values = Tensor::zeros(DType::f16, {4, 1, 8});
  for (int64_t key = 0; key < 4; ++key) values.select(0, key).fill(static_cast<double>(1 << key));
  Case c{.op = "attention",
         .params = {{"causal", true}},
         .inputs = {{"q", Tensor::zeros(DType::f16, {4, 1, 8})},
                    {"k", Tensor::zeros(DType::f16, {4, 1, 8})},
                    {"v", values},
                    {"cu_seqlens_q", Tensor::of(DType::i64, {0, 4})},
                    {"cu_seqlens_k", Tensor::of(DType::i64, {0, 4})},
                    {"spans", Tensor::of(DType::i64, {1, kHigh}).reshaped({1, 1, 2})},
                    {"chosen", Tensor::zeros(DType::i64, {4, 1, 3})}}};
  for (int64_t token = 0; token < 4; ++token) {
    const Tensor& chosen = c.inputs.at("chosen");
    chosen.write(chosen.at(token, 0, 0), -static_cast<double>(kHigh));
    chosen.write(chosen.at(token, 0, 1), 3);
    chosen.write(chosen.at(token, 0, 2), 1);
  }
  const Tensor out = KernelUnderTest("attention").outputs(c).at("out");
  EXPECT_EQ(out.real(0, 0, 0), 0);  // outside the span, so keys 1 and 3 are ahead of it
  EXPECT_EQ(out.real(1, 0, 0), 5);  // the mean of those two
}

}  // namespace
}  // namespace attncheck::testing
