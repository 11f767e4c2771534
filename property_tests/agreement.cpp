// A backend against the reference, for every operation in the table.
#include "property_tests/support/kernel_under_test.h"

namespace attncheck::testing {
namespace {

class Agreement : public ::testing::TestWithParam<std::string> {};

TEST_P(Agreement, ADefaultRunPassesAndCoversEveryFeature) {
  const RunReport report = run_subject(GetParam(), RunOptions().cases);
  const OperationReport& operation = report.operations.at(0);
  EXPECT_LT(20 * (operation.count(Outcome::weak) + operation.count(Outcome::skip)),
            std::ssize(operation.cases));
  for (const auto& [feature, passes] : operation.coverage()) EXPECT_GT(passes, 0) << feature;
}

TEST_P(Agreement, EveryOptionOfTheBackendPasses) {
  Names options{"batch-invariant,graph"};
  if (!subject().starts_with("emu-")) options.emplace_back("graph");
  if (subject() == "emu-cuda") options.emplace_back("sm_90");
  if (subject() == "emu-hip") options.emplace_back("gfx90a");
  for (const std::string& option : options)
    EXPECT_EQ(run_subject(GetParam(), 80, option).result(), RunResult::pass) << option;
}

// A window moves a block's first key, and so its tiles, with the queries that share the block.
TEST(AgreementInChunks, HoldsUnderAWindow) {
  KernelUnderTest kernel("attention", "batch-invariant");
  Backend backend(subject() + ":batch-invariant");
  const CaseSource source = kernel.source({"calls=chunked", "causal=true", "window_left=100", "lq=150",
                                           "lk=400", "batch=1", "kv_heads=1", "group=1", "head_dim=16"});
  for_cases(source, 4, [&](const Case& c) {
    const Verdict verdict = CaseCheck(c, source.contract).run(backend.kernel_fn());
    EXPECT_FALSE(verdict.failed()) << verdict.detail;
  });
}

Names operation_names() {
  Names names;
  for (const Operation& operation : operations()) names.push_back(operation.name);
  return names;
}

INSTANTIATE_TEST_SUITE_P(Backend, Agreement, ::testing::ValuesIn(operation_names()),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace attncheck::testing
