#include <cmath>
#include <numeric>

#include "core/error.h"
#include "faults/search.h"
#include "property_tests/support/support.h"
#include "reference/attention/attention.h"
#include "reference/attention/state.h"

namespace attncheck::testing {
namespace {

// Narrow cases, to save time; they are as long as any.
std::string contract_with(const std::string& fields, const std::string& supports = "") {
  return fmt::format(
      R"({{"supports": {{"head_dim": {{"max": 32}}, "head_dim_v": {{"max": 32}}, "group": {{"max": 2}},
                         "kv_heads": {{"max": 2}}, "lq": {{"max": 9}}, "batch": {{"max": 3}} {}}} {}}})",
      supports.empty() ? "" : "," + supports, fields.empty() ? "" : "," + fields);
}

struct Tally {
  int64_t passed = 0;
  int64_t failed = 0;
  std::string first_failure;
};

Backend model_backend(const std::string& name) {
  return Backend(faults::backend_name(faults::model_named(name)));
}

Tally check(const CaseSource& source, Backend&& kernel, bool stop_at_failure) {
  Tally tally;
  for (int64_t index = 0; index < cases(100) && (!stop_at_failure || tally.failed == 0); ++index) {
    CaseCheck check(source.generate(index), source.contract);
    const Verdict& verdict = check.run(kernel.kernel_fn());
    tally.passed += verdict.outcome == Outcome::pass ? 1 : 0;
    if (verdict.failed() && tally.failed++ == 0)
      tally.first_failure = fmt::format("case {}: {}: {}", index, check.summary(), verdict.detail);
  }
  return tally;
}

struct Variant {
  std::string name;  // of a correct kernel of the catalogue
  Names settings;    // under which it differs from a typical one
};

TEST(Verdict, WhatAKernelMustDeclareFailsUnderTheDefaultContract) {
  const std::vector<Variant> variants{
      {"dequantized-keys", {"dtype=bf16", "kv_dtype=e4m3fn"}},
      {"truncated-tf32", {"dtype=f32"}},
      {"narrow-accumulator", {"dtype=f16"}},
      {"flushed-subnormals", {"dtype=f16", "family=needle", "alibi=head"}},
      {"sink-outside-lse", {"sinks=true", "empty_rows=false"}},
      {"alibi-by-key-position", {"alibi=true", "sinks=false"}},
      {"window-as-count", {"window_left=true", "empty_rows=false", "poison=stale"}}};
  for (const auto& [name, settings] : variants) {
    const std::string fields =
        name == "sink-outside-lse" ? R"("conventions": {"lse_layout": "HT", "empty_lse": "+inf"})" : "";
    EXPECT_GT(
        check(source_of("attention", settings, contract_with(fields)), model_backend(name), true).failed, 0)
        << name;
  }
}

TEST(Verdict, ATypicalKernelPassesWithAndWithoutAnLse) {
  for (const std::string& contract : {contract_with(""), contract_with("", R"("omits": ["lse"])")}) {
    const Tally tally = check(source_of("attention", {}, contract), model_backend("plain"), false);
    EXPECT_EQ(tally.failed, 0) << tally.first_failure;
    EXPECT_GT(tally.passed, cases(95));
  }
}

TEST(Verdict, AStridedCaseRunsUnderAnotherLayoutOfLse) {
  const CaseSource source = source_of("attention", {"strided=true"}, contract_with(""));
  const Contract other = source.operation->contract(faults::model_named("sink-outside-lse").contract);
  Backend kernel = model_backend("sink-outside-lse");
  for_cases(source, 30, [&](const Case& c) {
    CaseCheck check(CaseCheck(c, source.contract).record(), other);
    EXPECT_FALSE(check.run(kernel.kernel_fn()).failed()) << check.verdict().detail;
  });
}

TEST(Verdict, MistakesAreCaughtFromOutAlone) {
  const CaseSource source = source_of("attention", {"dtype=bf16"}, contract_with("", R"("omits": ["lse"])"));
  for (const char* fault : {"scale-1-percent-off", "last-key-dropped", "logits-in-16-bits"})
    EXPECT_GT(check(source, model_backend(fault), true).failed, 0) << fault;
  const CaseSource sinks =
      source_of("attention", {"dtype=bf16", "sinks=true"}, contract_with("", R"("omits": ["lse"])"));
  const std::string failure = check(sinks, model_backend("sink-in-every-pass"), true).first_failure;
  EXPECT_NE(failure.find(": out["), std::string::npos) << failure;
}

// Otherwise the cheap test could pass what the bound would fail.
TEST(Verdict, TheCheapAllowanceNeverExceedsTheBound) {
  for (const char* fields :
       {"", R"("arithmetic": {"kv": "f16", "partials": "bf16", "merges": 3, "truncated": ["weights"]})",
        R"("arithmetic": {"query": "input", "weights": "e4m3fn", "accumulator_bits": 10})",
        R"("arithmetic": {"weights": "f32", "accumulator_bits": 14, "accumulator_span": 32})",
        R"("arithmetic": {"weights": "f32", "accumulator_bits": 14, "accumulator_block": 32})",
        R"("arithmetic": {"value_accumulator": "f16"})"}) {
    const CaseSource source = source_of("attention", {}, contract_with(fields));
    for_cases(source, 60, [&](const Case& c) {
      const AttentionArgs args = AttentionArgs::read(c.inputs, c.params);
      const auto e = reference::expect(reference::attention_problem(args),
                                       source.contract.arithmetic_for(args.q.dtype, args.out_dtype));
      std::vector<int64_t> channels(args.head_dim_v());
      std::iota(channels.begin(), channels.end(), 0);
      for (int64_t row = 0; row < e.rows; ++row) {
        const reference::RowBound bound = e.bound(row, channels);
        ASSERT_LE(e.least.lse_row(row), bound.lse);
        for (const int64_t i : channels)
          ASSERT_LE(e.least.out_row(row)[i], std::min(bound.out[i].below, bound.out[i].above));
      }
    });
  }
}

Verdict judge_two_keys(DType dtype, double q, double v, double out, const Params& params = {},
                       double descale = 1) {
  const Case c{.op = "attention",
               .params = params,
               .inputs = {{"q", tensor(dtype, {1, 1, 1}, {q})},
                          {"k", tensor(dtype, {2, 1, 1}, {q, q})},
                          {"v", tensor(dtype, {2, 1, 1}, {v, v})},
                          {"v_descale", tensor(DType::f32, {1}, {descale})},
                          {"cu_seqlens_q", Tensor::of(DType::i32, {0, 1})},
                          {"cu_seqlens_k", Tensor::of(DType::i32, {0, 2})}}};
  return CaseCheck(c, operation_named("attention").contract(""))
      .judge({{"out", tensor(dtype, {1, 1, 1}, {out})}});
}

TEST(Verdict, NaNFailsEvenWhereTheBoundIsUseless) {
  EXPECT_EQ(judge_two_keys(DType::bf16, 1e6, 1, 0).outcome, Outcome::weak);
  EXPECT_EQ(judge_two_keys(DType::bf16, 1e6, 1, kNaN).kind, FailureKind::not_finite);
  EXPECT_EQ(judge_two_keys(DType::bf16, 1, 1, 0).kind, FailureKind::wrong);
  EXPECT_EQ(judge_two_keys(DType::bf16, 1, 1, 1).outcome, Outcome::pass);
}

// Judges the reference's own outputs, after `change` has edited them.
Verdict judge_changed(Case c, const std::string& contract,
                      const std::function<void(const Tensors&)>& change) {
  const Operation& attention = operation_named("attention");
  Tensors actual;
  for (const auto& [name, exact] : attention.reference(c)) {
    const Tensor flat = exact.reshaped({exact.numel()});
    std::vector<double> values(flat.numel());
    flat.read_row(flat.data, values.data());
    actual[name] = tensor(name == "lse" ? DType::f32 : c.inputs.at("q").dtype, exact.shape, values);
  }
  change(actual);
  return CaseCheck(std::move(c), attention.contract(contract)).judge(actual);
}

// One query a request, all logits 0, and values that count from -3 to 3 over and over.
Case flat_case(const std::vector<int64_t>& cu_seqlens_k, const Params& params, const Tensors& more = {}) {
  std::vector<int64_t> cu_seqlens_q(cu_seqlens_k.size());
  std::iota(cu_seqlens_q.begin(), cu_seqlens_q.end(), 0);
  std::vector<double> values(cu_seqlens_k.back());
  for (size_t j = 0; j < values.size(); ++j) values[j] = static_cast<double>(j % 7) - 3;
  Case c{.op = "attention", .params = params, .inputs = more};
  c.inputs.insert({{"q", Tensor::zeros(DType::bf16, {cu_seqlens_q.back(), 1, 1})},
                   {"k", Tensor::zeros(DType::bf16, {cu_seqlens_k.back(), 1, 1})},
                   {"v", tensor(DType::bf16, {cu_seqlens_k.back(), 1, 1}, values)},
                   {"cu_seqlens_q", Tensor::of(DType::i32, cu_seqlens_q)},
                   {"cu_seqlens_k", Tensor::of(DType::i32, cu_seqlens_k)}});
  return c;
}

auto add_to(const char* name, double amount) {
  return [=](const Tensors& actual) {
    actual.at(name).write(actual.at(name).data, actual.at(name).read_real(actual.at(name).data) + amount);
  };
}

TEST(Verdict, AnEmptyRowIsExactWhateverItsSink) {
  const Case c = flat_case({0, 0}, {}, {{"sinks", tensor(DType::f32, {1}, {-1e9})}});
  EXPECT_FALSE(judge_changed(c, "", add_to("out", 0)).failed());
  EXPECT_TRUE(judge_changed(c, "", add_to("out", 1e-3)).failed());
  EXPECT_TRUE(judge_changed(c, "", add_to("lse", 1e5)).failed());
  EXPECT_TRUE(
      judge_changed(flat_case({0, 0}, {}), R"({"conventions": {"empty_lse": "any"}})", add_to("lse", kNaN))
          .failed());
}

TEST(Verdict, OneRequestThatZerosWouldPassMakesTheCaseWeak) {
  const Verdict verdict = judge_changed(flat_case({0, 1, 4000}, {}), "", add_to("out", 0));
  EXPECT_EQ(verdict.outcome, Outcome::weak);
  EXPECT_NE(verdict.detail.find("request 1"), std::string::npos) << verdict.detail;
}

TEST(Verdict, ARequestWithNoKeysOrWhoseAnswerIsZerosIsDecided) {
  EXPECT_EQ(judge_changed(flat_case({0, 7, 7, 8}, {}), "", add_to("out", 0)).outcome, Outcome::pass);
}

TEST(Verdict, AUselessBoundExcusesNoOutputBeyondTheValues) {
  Case c = flat_case({0, 2, 4}, {});  // request 0 has the values -3 and -2
  c.inputs["q"] = tensor(DType::bf16, {2, 1, 1}, {1e6, 0});
  c.inputs.at("k").fill(1e6);
  EXPECT_EQ(judge_changed(c, "", add_to("out", 2)).outcome, Outcome::weak);
  EXPECT_TRUE(judge_changed(c, "", add_to("out", 3)).failed());
  EXPECT_TRUE(judge_changed(c, "", add_to("out", -1)).failed());
  EXPECT_TRUE(judge_changed(c, "", add_to("lse", 1e30)).failed());
}

TEST(Verdict, APassNamesARowThatZerosWouldPass) {
  Case c = flat_case({0, 2}, {});
  c.inputs["q"] = tensor(DType::bf16, {1, 2, 1}, {0, 1e6});
  c.inputs.at("k").fill(1e6);
  const Verdict verdict = judge_changed(
      c, "", [](const Tensors& actual) { actual.at("out").write(actual.at("out").at(0, 1), 0); });
  EXPECT_EQ(verdict.outcome, Outcome::pass);
  EXPECT_NE(verdict.detail.find("out[0,1]"), std::string::npos) << verdict.detail;
}

TEST(Verdict, AlibiByDistanceIsHeldTighterInALongContext) {
  const Case c = flat_case({0, 100000}, {{"causal", true}, {"window_left", int64_t{8}}},
                           {{"alibi_slopes", tensor(DType::f32, {1}, {0.5})}});
  EXPECT_FALSE(judge_changed(c, "", add_to("lse", 0.02)).failed());
  EXPECT_TRUE(judge_changed(c, R"({"arithmetic": {"alibi": "distance"}})", add_to("lse", 0.02)).failed());
  // With a window, a kernel that counts by key position may or may not leave its offset in the LSE.
  for (const double offset : {0.0, 0.5 * 99999, 100.0}) {
    EXPECT_EQ(
        judge_changed(c, R"({"conventions": {"alibi_lse": "key_position"}})", add_to("lse", offset)).failed(),
        offset == 100);
  }
}

TEST(Verdict, InfinityIsRightOnlyWhereTheResultOverflows) {
  EXPECT_FALSE(judge_two_keys(DType::f16, 1, 60000, kInfinity, {}, 2).failed());
  EXPECT_TRUE(judge_two_keys(DType::f16, 1, 60000, -kInfinity, {}, 2).failed());
  EXPECT_TRUE(judge_two_keys(DType::f16, 1, 60000, kInfinity).failed());
}

}  // namespace
}  // namespace attncheck::testing
