// The bound must stay sharp as the keys grow in number, and still hold for right kernels.
#include <iostream>

#include "core/error.h"
#include "faults/search.h"
#include "property_tests/attention/hard_inputs.h"

namespace attncheck::testing {
namespace {

// The reference's `out` for `solved`, times `factor`, as bf16. Exact outputs are as the reference has them.
Verdict judge_scaled(const Case& c, const Case& solved, double factor, const std::string& contract = "") {
  const Operation& operation = operation_named(c.op);
  Tensors outputs = operation.reference(solved);
  outputs.erase("lse");
  const Tensor flat = outputs.at("out").reshaped({outputs.at("out").numel()});
  std::vector<double> values(flat.numel());
  flat.read_row(flat.data, values.data());
  for (double& value : values) value *= factor;
  outputs["out"] = tensor(DType::bf16, outputs.at("out").shape, values);
  return CaseCheck(c, operation.contract(contract)).judge(outputs);
}

Case normal_case(int64_t keys, DType dtype = DType::bf16) {
  return hard_case(kHardFamilies[0], KeyedRandom(seed())[keys], keys, dtype, dtype, 8, 128);
}

TEST(LongContextVerdict, SmallErrorsAreCaught) {
  const std::vector<std::tuple<int64_t, double, int64_t>> limits{
      {512, 0.015, 2}, {8192, 0.02, 8}, {32768, 0.03, 16}, {131072, 0.06, 64}};
  for (const auto& [keys, scale_error, dropped] : limits) {
    const Case c = normal_case(keys);
    Case shorter = c;
    shorter.inputs["cu_seqlens_k"] = Tensor::of(DType::i32, {0, keys - dropped});
    EXPECT_EQ(judge_scaled(c, c, 1).outcome, Outcome::pass) << keys;
    EXPECT_TRUE(judge_scaled(c, c, 1 + scale_error).failed()) << keys;
    EXPECT_TRUE(judge_scaled(c, shorter, 1).failed()) << keys;
  }
}

TEST(LongContextVerdict, CoarseArithmeticStillLeavesAVerdict) {
  const std::vector<std::tuple<DType, const char*, double>> kinds{
      {DType::e4m3fn, "", 1.3},
      {DType::e4m3fn, R"("weight_scale": 256, "accumulator_bits": 14, "accumulator_span": 128)", 2},
      {DType::e4m3fn, R"("weight_scale": 256, "accumulator_bits": 14, "accumulator_block": 32)", 1.45},
      {DType::bf16, R"("partials": "input")", 1.08},
      {DType::bf16, R"("truncated": ["weights", "out"])", 1.12},
      {DType::bf16, R"("query": "input")", 1.1},
      {DType::bf16, R"("query": "input", "kv": "input")", 1.3}};
  for (const auto& [dtype, arithmetic, factor] : kinds) {
    const Case c = normal_case(16384, dtype);
    const std::string contract = fmt::format(R"({{"arithmetic": {{{}}}}})", arithmetic);
    EXPECT_EQ(judge_scaled(c, c, 1, contract).outcome, Outcome::pass) << arithmetic;
    EXPECT_TRUE(judge_scaled(c, c, factor, contract).failed()) << arithmetic;
  }
}

TEST(LongContextVerdict, HoppersFp8IsDecidedOnTheLongestRequests) {
  const Case c = normal_case(131072, DType::e4m3fn);
  const std::string hopper =
      R"({"arithmetic": {"weight_scale": 256, "accumulator_bits": 14, "accumulator_block": 32}})";
  EXPECT_EQ(judge_scaled(c, c, 1, hopper).outcome, Outcome::pass);
}

TEST(LongContextVerdict, AnAccumulatorOf16BitsStillLeavesAVerdict) {
  const std::string contract = R"({"arithmetic": {"value_accumulator": "f16"}})";
  for (const auto& [keys, factor] : {std::pair{512, 1.15}, {8192, 1.6}}) {
    const Case c = normal_case(keys);
    EXPECT_EQ(judge_scaled(c, c, 1, contract).outcome, Outcome::pass) << keys;
    EXPECT_TRUE(judge_scaled(c, c, factor, contract).failed()) << keys;
  }
}

TEST(LongContextVerdict, EveryPathStaysSharp) {
  const Names shared{"dtype=bf16", "family=normal", "far_offsets=false", "padding=false",
                     "other_out_dtype=false"};
  const Names dense{"batch=1", "lq=2", "lk=8192", "kv_dtype=bf16"};
  const std::vector<std::tuple<const char*, Names, double>> paths{
      {"dcp_attention",
       {"ranks=8", "kv_heads=1", "group=2", "head_dim=128", "window_left=false", "alibi=false"},
       1.15},
      {"cascade_attention", {"kv_heads=1", "group=2", "head_dim=128"}, 1.05},
      {"mla_decode", {"heads=2", "latent_dim=512"}, 1.03},
      {"mla_prefill",
       {"heads=2", "latent_dim=512", "nope_dim=128", "head_dim_v=128", "chunk_tokens=2048"},
       1.2}};
  for (auto [op, settings, factor] : paths) {
    for (const Names* more : {&shared, &dense}) settings.insert(settings.end(), more->begin(), more->end());
    const Case c = source_of(op, settings).generate(0);
    EXPECT_EQ(judge_scaled(c, c, 1).outcome, Outcome::pass) << op;
    EXPECT_TRUE(judge_scaled(c, c, factor).failed()) << op;
  }
}

TEST(LongContextVerdict, AnOutputLiesWithinTheRangeOfItsValues) {
  const Case c = normal_case(16384, DType::e4m3fn);
  const std::string narrow = R"({"arithmetic": {"accumulator_bits": 14}})";
  const Verdict right = judge_scaled(c, c, 1, narrow);
  EXPECT_EQ(right.outcome, Outcome::weak);
  EXPECT_NE(right.detail.find("request 0"), std::string::npos) << right.detail;
  EXPECT_NE(right.detail.find("accumulator_span"), std::string::npos) << right.detail;
  EXPECT_TRUE(judge_scaled(c, c, 1000, narrow).failed());
}

// Terms of two sizes and opposite signs are each cut alike, so their cuts do not cancel.
TEST(LongContextVerdict, HoppersFp8PassesOnLongStripes) {
  const faults::Model& model = faults::model_named("hopper-fp8");
  Backend backend(faults::backend_name(model));
  const HardFamily& stripes =
      *std::ranges::find(kHardFamilies, std::string_view("stripes of 1"), &HardFamily::name);
  const Case c = hard_case(stripes, KeyedRandom(seed()), 131072, DType::e4m3fn, DType::e4m3fn);
  const Verdict verdict =
      CaseCheck(c, operation_named(c.op).contract(model.contract)).run(backend.kernel_fn());
  EXPECT_TRUE(verdict.outcome == Outcome::pass || verdict.outcome == Outcome::weak) << verdict.detail;
}

// Each kernel meets each family. The types and the lengths take turns.
TEST(LongContextVerdict, RightKernelsPassOnHardInputs) {
  const std::vector<std::pair<DType, DType>> types{{DType::bf16, DType::bf16},
                                                   {DType::f16, DType::f16},
                                                   {DType::bf16, DType::e4m3fn},
                                                   {DType::e4m3fn, DType::e4m3fn},
                                                   {DType::f32, DType::f32}};
  std::vector<int64_t> lengths{17, 700, 4097};
  if (is_long_run()) lengths.insert(lengths.end(), {100, 32768, 131072});
  std::vector<std::pair<Contract, std::unique_ptr<Backend>>> kernels;
  Names names;
  for (const faults::Model& model : faults::correct_kernels()) {
    if (model.op != "attention") continue;
    names.push_back(model.name);
    kernels.emplace_back(operation_named(model.op).contract(model.contract),
                         std::make_unique<Backend>(faults::backend_name(model)));
  }
  std::map<Outcome, int64_t> outcomes;
  for (int64_t index = 0; index < cases(2 * std::ssize(kHardFamilies)); ++index) {
    const HardFamily& family = kHardFamilies[index % std::ssize(kHardFamilies)];
    const auto [dtype, kv_dtype] = types[index % std::ssize(types)];
    const KeyedRandom random = KeyedRandom(seed())[index];
    const int64_t keys = lengths[random("keys").below(std::ssize(lengths))];
    const Case c = hard_case(family, random, keys, dtype, kv_dtype);
    for (size_t i = 0; i < kernels.size(); ++i) {
      const Verdict verdict = CaseCheck(c, kernels[i].first).run(kernels[i].second->kernel_fn());
      ++outcomes[verdict.outcome];
      EXPECT_FALSE(verdict.failed()) << fmt::format("{} on {}, case {}: {} keys, {}, KV {}: {}", names[i],
                                                    family.name, index, keys, name_of(dtype),
                                                    name_of(kv_dtype), verdict.detail);
    }
  }
  std::cout << outcomes[Outcome::pass] << " passed, " << outcomes[Outcome::weak] << " weak\n";
  EXPECT_GT(outcomes[Outcome::pass], 4 * outcomes[Outcome::weak]);
}

}  // namespace
}  // namespace attncheck::testing
