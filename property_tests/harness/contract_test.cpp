#include "core/error.h"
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
      {R"({"supports": {"dtype": "fp8"}})", "could mean e4m3fn or e4m3fnuz or e5m2"},
      {R"({"supports": {"dtype": []}})", "allows no value"},
      {R"({"supports": {"head_dim": {"min": 9, "max": 15, "multiple_of": 8}}})", "allows no value"},
      {R"({"supports": {"alignment": 12}})", "power of two"},
      {R"({"supports": {"finite_unused": ["vcache"]}})", "did you mean 'v_cache'"},
      {R"({"arithmetic": {"merges": 0}})", "merges is 0"},
      {R"({"arithmetic": {"by_dtyp": {}}})", "did you mean 'by_dtype'"},
      {R"({"arithmetic": {"by_dtype": {"bff16": {}}}})", "did you mean 'bf16'"},
      {R"({"arithmetic": {"by_dtype": {"f16": {"weight": "f32"}}}})", "did you mean 'weights'"},
      {R"({"arithmetic": {"by_kv_dtype": {"e5m2": {"merges": 0}}}})", "by_kv_dtype.e5m2: merges is 0"},
      {R"({"arithmetic": {"by_dtype": {"f16": 3}}})", "by_dtype.f16 is 3, but must be a JSON object"},
      {R"({"operations": {"atention": {}}})", "did you mean 'attention'"},
      {R"({"operations": {"topk": {"support": {}}}})", "did you mean 'supports'"},
      {R"({"operations": {"attention": {"supports": {"headdim": 64}}}})", "did you mean 'head_dim'"},
      {R"({"supports": 1, "operations": {"attention": {"supports": {}}}})", "must be a JSON object"},
      {R"({"supports": {"poisoned_keys": "all"}})", "poisoned_keys"},
      {R"({"arithmetic": []})", "must be a JSON object"},
      {R"({"promises": {"repeatable": "mostly"}})", "true or false"},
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

TEST(Contract, AnOperationsOwnFieldsReplaceTheCommonOnes) {
  const char* json = R"({"arithmetic": {"partials": "bf16", "merges": 3, "by_dtype": {"f16": {"merges": 5}}},
      "operations": {"attention": {"supports": {"head_dim": 64}},
                     "merge_states": {"arithmetic": {"partials": "f32", "by_dtype": {"f16": {"weights": "f16"}}}}}})";
  EXPECT_FALSE(parse(json).supports.allows("head_dim", int64_t{128}));
  EXPECT_EQ(parse(json).arithmetic.partials, Precision::bf16);
  const Contract merge = operation_named("merge_states").contract(json);
  EXPECT_EQ(merge.arithmetic.partials, Precision::f32);
  EXPECT_EQ(merge.arithmetic.merges, 3);
  const Contract half = merge.for_case({{"dtype", "f16"}});
  EXPECT_EQ(half.arithmetic.merges, 5);
  EXPECT_EQ(half.arithmetic.weights, Precision::f16);
}

TEST(Contract, AnOperationsOwnFieldsAlsoReplaceTheCommonOnesForOneType) {
  const auto merges = [](const char* own) {
    const std::string json = fmt::format(
        R"({{"arithmetic": {{"by_dtype": {{"e4m3fn": {{"merges": 5}}}}}}, "operations": {{"attention": {{"arithmetic": {}}}}}}})",
        own);
    return parse(json).for_case({{"dtype", "e4m3fn"}}).arithmetic.merges;
  };
  EXPECT_EQ(merges(R"({"partials": "bf16"})"), 5);
  EXPECT_EQ(merges(R"({"merges": 2})"), 2);
  EXPECT_EQ(merges(R"({"by_dtype": {"fp8": {"merges": 3}}})"), 3);
  EXPECT_EQ(merges(R"({"merges": 2, "by_dtype": {"fp8": {"merges": 3}}})"), 3);
  EXPECT_EQ(merges(R"({"by_dtype": {"e5m2": {"merges": 3}}})"), 5);
}

constexpr const char* kByType = R"({"arithmetic": {"exp_error": 0.01, "by_kv_dtype": {"fp8": {"merges": 2}},
    "by_dtype": {"fp8": {"accumulator_bits": 14, "exp_error": "auto"}, "e5m2": {"accumulator_bits": 12, "merges": 4}}}})";

TEST(Contract, ArithmeticForOneTypeLeavesTheOthersAlone) {
  const Contract contract = parse(parse(kByType).to_json());
  EXPECT_EQ(contract.arithmetic_for(DType::bf16, DType::bf16).narrow_step, 0);
  EXPECT_EQ(contract.arithmetic_for(DType::bf16, DType::bf16).exp_error, 0.01);
  EXPECT_EQ(contract.arithmetic_for(DType::e4m3fnuz, DType::bf16).narrow_step, 0x1p-13);
  EXPECT_EQ(contract.arithmetic_for(DType::e4m3fnuz, DType::bf16).exp_error, 0x1p-12);
  EXPECT_EQ(contract.arithmetic_for(DType::e5m2, DType::bf16).narrow_step, 0x1p-11);
  const auto merges = [&](const char* dtype, const char* kv_dtype) {
    return contract.for_case({{"dtype", dtype}, {"kv_dtype", kv_dtype}}).arithmetic.merges;
  };
  EXPECT_EQ(merges("bf16", "bf16"), 1);
  EXPECT_EQ(merges("bf16", "e5m2"), 2);
  EXPECT_EQ(merges("e5m2", "e5m2"), 4);
}

TEST(Contract, ACaseRecordsTheArithmeticOfItsOwnTypes) {
  const CaseSource source = source_of("attention", {"dtype=e4m3fn"}, kByType);
  const CaseCheck check(source.generate(0), source.contract);
  const Contract saved = parse(check.record().contract);
  EXPECT_FALSE(saved.varies_by_type());
  EXPECT_EQ(saved.arithmetic.accumulator_bits, 14);
  EXPECT_EQ(saved.arithmetic.merges, 2);
  EXPECT_EQ(check.contract().arithmetic.accumulator_bits, 14);
}

TEST(Contract, AVerdictUsesTheFieldsOfItsCasesTypes) {
  const Operation& attention = operation_named("attention");
  const Case c =
      source_of("attention", {"dtype=f16", "kv_dtype=e4m3fn", "family=normal", "batch=1", "lq=2", "lk=9"})
          .generate(0);
  const Tensors exact = attention.reference(c);
  const auto bound = [&](const char* arithmetic) {
    return attention.judge(c, parse(fmt::format(R"({{"arithmetic": {}}})", arithmetic)), exact).typical_bound;
  };
  EXPECT_GT(bound(R"({"kv": "bf16"})"), bound("{}"));
  EXPECT_EQ(bound(R"({"by_kv_dtype": {"fp8": {"kv": "bf16"}}})"), bound(R"({"kv": "bf16"})"));
  EXPECT_EQ(bound(R"({"by_dtype": {"fp8": {"kv": "bf16"}}})"), bound("{}"));
}

TEST(Contract, TheIndexersLogitsTakeTheFieldsOfItsCodes) {
  const Operation& indexer = operation_named("indexer");
  const Contract contract = indexer.contract(
      R"({"arithmetic": {"by_dtype": {"fp8": {"accumulator_bits": 14}, "bf16": {"truncated": ["out"]}}}})");
  const Contract own = contract.for_case({{"dtype", "bf16"}, {"format", "e4m3fn"}});
  for (const Contract& each : {own, indexer.contract(own.to_json())}) {
    EXPECT_EQ(each.arithmetic_for(DType::e4m3fn, DType::f32).narrow_step, 0x1p-13);
    EXPECT_FALSE(each.arithmetic_for(DType::e4m3fn, DType::f32).out.biased);
    EXPECT_EQ(each.arithmetic_for(DType::bf16, DType::bf16).narrow_step, 0);
    EXPECT_TRUE(each.arithmetic_for(DType::bf16, DType::bf16).out.biased);
  }
}

}  // namespace
}  // namespace attncheck::testing
