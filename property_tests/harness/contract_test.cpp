#include "property_tests/support/support.h"

namespace attncheck::testing {
namespace {

Contract parse(const std::string& json) { return operation_named("attention").contract(json); }

TEST(Contract, ASavedContractReadsBackTheSame) {
  const std::string saved =
      parse(R"({"supports": {"dtype": ["f16"], "head_dim": {"max": 128, "multiple_of": 8}, "softcap": false,
      "alibi": true, "alignment": 8, "finite_unused": ["v"]}, "arithmetic": {"partials": "bf16", "exp_error": 0.001},
      "conventions": {"lse_base": 2}, "promises": {"repeatable": true}})")
          .to_json();
  EXPECT_EQ(parse(saved).to_json(), saved);
  for (const char* part : {R"("lse_base":"2")", R"("weights":"auto")", R"("batch_invariant":false)",
                           R"("sinks":"any")", R"("softcap":[0.0])"}) {
    EXPECT_NE(saved.find(part), std::string::npos) << part;
  }
}

TEST(Contract, FieldsOfOtherOperationsArePassedOver) {
  const Operation& merge = operation_named("merge_states");
  const std::string saved =
      merge.contract(R"({"arithmetic": {"kv": "e5m2"}, "conventions": {"window": "count"}})").to_json();
  EXPECT_EQ(saved, merge.contract("").to_json());
  EXPECT_EQ(saved.find("window"), std::string::npos);
  EXPECT_EQ(merge.contract(R"({"arithmetic": {"kv": "e5m2"}})").arithmetic.kv, Precision::none);
  EXPECT_TRUE(rejects([&] { merge.contract(R"({"conventions": {"windo": "count"}})"); }, "did you mean"));
}

TEST(Contract, CasesDrawnForAKernelThatTakesNoPoisonAreNotSkipped) {
  for (const Operation& operation : operations()) {
    Names limits{R"("poison": "stale")"};
    if (contains(operation.schema.inputs, "logits")) limits.emplace_back(R"("finite_unused": ["logits"])");
    for (const std::string& limit : limits) {
      const CaseSource source = source_of(operation.name, {}, R"({"supports": {)" + limit + "}}");
      for (int64_t index = 0; index < cases(15); ++index) {
        EXPECT_EQ(CaseCheck(source.generate(index), source.contract).unsupported(), "")
            << operation.name << ", case " << index << ", with " << limit;
      }
    }
  }
}

TEST(Contract, MistakesAreNamed) {
  const std::vector<std::pair<std::string, std::string>> table{
      {R"({"support": {}})", "did you mean 'supports'"},
      {R"({"supports": {"headdim": 64}})", "did you mean 'head_dim'"},
      {R"({"supports": {"dtype": "fp16"}})", "did you mean 'f16'"},
      {R"({"supports": {"dtype": []}})", "allows no value"},
      {R"({"supports": {"head_dim": {"min": 9, "max": 15, "multiple_of": 8}}})", "allows no value"},
      {R"({"supports": {"alignment": 12}})", "power of two"},
      {R"({"supports": {"finite_unused": ["vcache"]}})", "did you mean 'v_cache'"},
      {R"({"arithmetic": {"merges": 0}})", "merges is 0"},
      {R"({"arithmetic": []})", "must be a JSON object"},
      {R"({"promises": {"repeatable": "true"}})", "true or false"},
      {R"({"promises": {},})", "not valid JSON"},
  };
  for (const auto& entry : table) EXPECT_TRUE(rejects([&] { parse(entry.first); }, entry.second));
}

TEST(Contract, DefaultWeightsAreTheNarrowerOfInputAndOutput) {
  const Contract contract = parse("");
  EXPECT_EQ(contract.arithmetic_for(DType::f16, DType::f32).weights.relative, 0x1p-11);
  EXPECT_EQ(contract.arithmetic_for(DType::f32, DType::bf16).weights.relative, 0x1p-8);
  EXPECT_EQ(contract.arithmetic_for(DType::bf16, DType::f16).weights.absolute, 0x1p-25);
  EXPECT_EQ(contract.arithmetic_for(DType::e4m3fn, DType::bf16).weights.absolute, 0x1p-10);
  EXPECT_EQ(contract.arithmetic_for(DType::f32, DType::f32).exp_error, 0x1p-19);
}

}  // namespace
}  // namespace attncheck::testing
