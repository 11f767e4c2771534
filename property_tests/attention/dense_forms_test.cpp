// A bias, masks for each head, top-left alignment and dense batches.
#include <set>

#include "core/attention/request.h"
#include "harness/ops/attention/attention.h"
#include "property_tests/support/support.h"

namespace attncheck::testing {
namespace {

constexpr auto kDenseForms = R"({"supports": {"bias": "any", "head_bias": "any", "head_mask": "any",
    "top_left": "any", "dense": "any", "poisoned_keys": "masked", "many_tiles": false}})";

Tensors solved_attention(const Case& c) { return operation_named("attention").reference(c); }

// The same case with one mask for all heads, which shows just what `head` sees.
Case with_mask_of(Case c, const AttentionArgs& args, int64_t head) {
  std::vector<int64_t> entries;
  for (const Request& r : requests_of(args)) {
    for (int64_t n = 0; n < r.queries * r.keys; ++n) {
      const int64_t i = n / r.keys;
      const int64_t j = n % r.keys;
      const int64_t position = args.top_left ? i : i + r.keys - r.queries;
      const bool shown =
          args.custom_mask ? args.mask_at(head, std::ssize(entries)) : !args.causal || j <= position;
      entries.push_back(shown && (!args.bias || args.bias_at(head, std::ssize(entries)) > -kInfinity) ? 1
                                                                                                      : 0);
    }
  }
  c.inputs["custom_mask"] = Tensor::of(DType::u8, entries);
  c.inputs.erase("bias");
  c.params.erase("top_left");
  return c;
}

TEST(DenseForms, EachHeadEqualsAPlainMask) {
  const CaseSource source =
      source_of("attention",
                {"poison=stale", "positions=false", "alibi=false", "window_left=false", "window_right=false"},
                kDenseForms);
  for_cases(source, 40, [](const Case& drawn, int64_t index) {
    Case c = drawn;
    if (c.inputs.contains("bias")) {  // of 0 and -inf
      const Tensor bias = c.inputs["bias"] = c.inputs["bias"].clone();
      for (int64_t n = 0; n < bias.numel(); ++n) {
        std::byte* entry = bias.at(n / bias.shape[1], n % bias.shape[1]);
        bias.write(entry, bias.read_real(entry) < -1 ? -kInfinity : 0);
      }
    }
    const AttentionArgs args = AttentionArgs::read(c.inputs, c.params);
    const int64_t head = index % args.heads();
    Tensors whole = solved_attention(c);
    Tensors plain = solved_attention(with_mask_of(c, args, head));
    for (Tensors* outputs : {&whole, &plain}) {
      for (auto& output : *outputs) output.second = output.second.select(1, head).clone();
    }
    EXPECT_TRUE(close(whole, plain));
  });
}

TEST(DenseForms, ARequestAloneKeepsItsRows) {
  for_cases(source_of("attention", {"batch=3", "padding=false"}, kDenseForms), 30, [](const Case& c) {
    const AttentionArgs args = AttentionArgs::read(c.inputs, c.params);
    const Request request = requests_of(args)[1];
    Tensors rows = solved_attention(c);
    for (auto& output : rows)
      output.second = output.second.slice(0, request.first_token, request.first_token + request.queries);
    EXPECT_TRUE(close(rows, solved_attention(select_requests(c, {1}))));
  });
}

TEST(DenseForms, TheRoundedReferencePassesAndEveryFormIsDrawn) {
  const CaseSource source = source_of("attention", {}, kDenseForms);
  std::set<std::string> drawn;
  for_cases(source, 80, [&](const Case& c) {
    const CaseCheck check(c, source.contract);
    EXPECT_EQ(check.unsupported(), "");
    for (const std::string& feature : source.allowed.features_of(check.setting_values()))
      drawn.insert(feature);
    const Tensors exact = solved_attention(c);
    Tensors actual;
    for (const Output& output : check.info().outputs) {
      const Tensor numbers = exact.at(output.name).reshaped({exact.at(output.name).numel()});
      const Tensor rounded = Tensor::zeros(output.dtype, numbers.shape);
      for (int64_t n = 0; n < numbers.numel(); ++n) rounded.write(rounded.at(n), numbers.real(n));
      actual[output.name] = rounded.reshaped(output.shape);
    }
    const Verdict verdict = check.judge(actual);
    EXPECT_FALSE(verdict.failed()) << verdict.detail;
  });
  for (const char* feature :
       {"bias=f32", "bias=f16", "bias=bf16", "head_bias", "head_mask", "top_left", "dense"})
    EXPECT_TRUE(drawn.contains(feature)) << feature;
}

TEST(DenseForms, OnlyAContractThatNamesThemGetsThem) {
  const Contract usual = operation_named("attention").contract("");
  for (const char* setting :
       {"bias=f32", "head_bias=true", "head_mask=true", "top_left=true", "dense=true"}) {
    for_cases(source_of("attention", {setting}, kDenseForms), 3, [&](const Case& c) {
      EXPECT_TRUE(CaseCheck(c, usual).unsupported().starts_with("the contract does not support"));
    });
  }
  for_cases(source_of("attention"), 5, [&](const Case& c) {
    const Params params = CaseCheck(c, usual).record().params;
    EXPECT_FALSE(params.contains("top_left") || params.contains("axes"));
  });
}

TEST(DenseForms, BadInputIsNamed) {
  // Two queries on three keys, in two heads. Causal, so query 0 does not see key 2.
  const auto validate = [](const Tensors& inputs, const Params& params = {}) {
    Case c{.op = "attention", .params = params, .inputs = inputs};
    c.params.emplace("causal", true);
    c.inputs.insert({{"q", Tensor::zeros(DType::f16, {2, 2, 1})},
                     {"k", Tensor::zeros(DType::f16, {3, 2, 1})},
                     {"v", Tensor::zeros(DType::f16, {3, 2, 1})},
                     {"cu_seqlens_q", Tensor::of(DType::i32, {0, 2})},
                     {"cu_seqlens_k", Tensor::of(DType::i32, {0, 3})}});
    return [c] { const CaseCheck check(c, operation_named(c.op).contract("")); };
  };
  const Tensor unused_nan = tensor(DType::f32, {1, 6}, {0, -kInfinity, kNaN, 0, 0, 0});
  const Tensor mask = tensor(DType::u8, {2, 6}, {1, 1, 0, 1, 1, 0, 1, 1, 1, 1, 1, 1});
  EXPECT_NO_THROW(validate({{"bias", unused_nan}})());
  EXPECT_TRUE(rejects(validate({{"bias", unused_nan}, {"custom_mask", mask}}),
                      "bias[0,2] is NaN, and query 0 of request 0 adds it to key 2"));
  EXPECT_TRUE(
      rejects(validate({{"bias", Tensor::full(DType::f16, {2, 6}, kInfinity)}}), "bias[0,0] is +inf"));
  EXPECT_TRUE(rejects(validate({{"bias", Tensor::zeros(DType::f32, {3, 6})}}), "bias has 3 rows"));
  EXPECT_TRUE(rejects(validate({{"bias", Tensor::zeros(DType::f32, {6})}}), "must be [1 or H,sum of Lq*Lk]"));
  EXPECT_TRUE(
      rejects(validate({{"bias", Tensor::zeros(DType::f32, {1, 5})}}), "bias has 5 entries in a row"));
  EXPECT_TRUE(rejects(validate({{"custom_mask", Tensor::zeros(DType::u8, {1, 6})}}), "must be [H=2,"));

  // Only head 1 sees key 2.
  EXPECT_NO_THROW(
      validate({{"custom_mask", mask}, {"k", tensor(DType::f16, {3, 2, 1}, {0, 0, 0, 0, kNaN, 0})}})());
  EXPECT_TRUE(rejects(
      validate({{"custom_mask", mask}, {"k", tensor(DType::f16, {3, 2, 1}, {0, 0, 0, 0, kNaN, kNaN})}}),
      "k[2,1,0] is NaN"));

  for (const char* axes : {"", "b,h", "i,i", "b+,i", "b-1,i", "x,i", "i,", "b+99999999999,i"})
    EXPECT_TRUE(rejects(validate({}, {{"axes", axes}}), "must list the axes")) << axes;
  EXPECT_TRUE(rejects(validate({{"cu_seqlens_q", Tensor::of(DType::i32, {0, 1})}}, {{"axes", "b,h,i"}}),
                      "equal lengths"));
  EXPECT_TRUE(rejects(validate({{"positions", Tensor::of(DType::i32, {0, 1})}}, {{"top_left", true}}),
                      "top_left does not go with positions"));
}

}  // namespace
}  // namespace attncheck::testing
