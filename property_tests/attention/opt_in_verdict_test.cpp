// The verdict and the diagnosis on attention's opt-in forms.
#include <rapidcheck/Shrinkable.h>

#include <cmath>
#include <numeric>

#include "core/keyed_random.h"
#include "harness/diagnose/diagnose.h"
#include "harness/ops/attention/attention.h"
#include "property_tests/attention/opt_in_forms.h"
#include "reference/attention/state.h"

namespace attncheck::testing {
namespace {

Verdict judged_form(const Case& c, const Tensor& out, const std::string& arithmetic = "{}") {
  const std::string contract =
      fmt::format(R"({{"supports": {{"omits": ["lse"]}}, "arithmetic": {}}})", arithmetic);
  return CaseCheck(c, operation_named(c.op).contract(contract)).judge({{"out", out}});
}

// One query with an fp16 `q` of 1, on one page of keys with one channel.
Case one_row(const std::vector<double>& logits, const Tensor& v_cache, const Params& params, Tensors inputs) {
  const int64_t keys = std::ssize(logits);
  inputs.insert({{"q", Tensor::full(DType::f16, {1, 1, 1}, 1)},
                 {"cu_seqlens_q", Tensor::of(DType::i32, {0, 1})},
                 {"k_cache", tensor(v_cache.dtype, {1, keys, 1, 1}, logits)},
                 {"v_cache", v_cache.reshaped({1, keys, 1, 1})},
                 {"block_table", Tensor::zeros(DType::i32, {1, 1})},
                 {"seq_lens", Tensor::of(DType::i32, {keys})}});
  return {.op = "attention", .params = params, .inputs = inputs};
}

TEST(OptInVerdict, OnlyTheCodesNearestToTheQuotientPass) {
  const auto passes = [](const char* type, double value, double scale, double code) {
    const Case c = one_row({0}, tensor(DType::f16, {1}, {value}), {{"out_dtype", type}},
                           {{"out_scale", tensor(DType::f32, {1}, {scale})}});
    const Tensor out = tensor(dtype_named(type), {1, 1, 1}, {code});
    if (std::isinf(code)) out.data[0] = static_cast<std::byte>(kE5M2.top_exponent());
    return !judged_form(c, out).failed();
  };
  EXPECT_TRUE(passes("e4m3fn", 51, 3, 16));  // a tie
  EXPECT_TRUE(passes("e4m3fn", 51, 3, 18));
  EXPECT_FALSE(passes("e4m3fn", 51.5, 3, 16));  // so the weights are not taken to be FP8
  EXPECT_TRUE(passes("e4m3fn", 46, 3, 15));
  EXPECT_FALSE(passes("e4m3fn", 46, 3, 16));  // though it is within half of that code's upper step
  EXPECT_TRUE(passes("e4m3fn", -5000, 3, -448));
  EXPECT_FALSE(passes("e4m3fn", -5000, 3, -416));
  EXPECT_FALSE(passes("e4m3fnuz", 5000, 3, 224));
  EXPECT_TRUE(passes("e5m2", 60000, 0.5, 57344));
  EXPECT_FALSE(passes("e5m2", 60000, 0.5, kInfinity));
}

// A kernel that rounds a weight times its value's scale to fp16. At a scale of 10^-6, that product is
// subnormal.
TEST(OptInVerdict, WeightsThatAreRoundedWithTheirScalesPassIfDeclared) {
  constexpr auto kDeclared = R"({"by_kv_dtype": {"token": {"v_scale_on_weights": true}}})";
  int64_t undeclared_failures = 0;
  for (int64_t trial = 0; trial < 60; ++trial) {
    const KeyedRandom random = KeyedRandom(seed())[trial];
    const int64_t keys = int64_t{2} << trial % 10;
    const double size = trial % 2 == 0 ? 1e-6 : 0.03;
    std::vector<double> logits, codes, scales;
    for (int64_t j = 0; j < keys; ++j) {
      logits.push_back(static_cast<double>(-random("k")[j].below(j == 0 ? 1 : 7)));
      codes.push_back(static_cast<double>(trial % 3 == 0 ? 100 : random("v")[j].below(255) - 127));
      // In a third of the trials, the products tie although the logits do not.
      scales.push_back(
          static_cast<float>(size * (trial % 3 == 1 ? std::exp(-logits[j]) : random("s")[j].uniform(1, 4))));
    }
    double sum = 0;
    double total = 0;
    for (int64_t j = 0; j < keys; ++j) {
      sum += decode(kF16, encode(kF16, std::exp(logits[j]) * scales[j])) * codes[j];
      total += std::exp(logits[j]);
    }
    const Case c =
        one_row(logits, tensor(DType::i8, {keys}, codes), {{"kv_format", "token"}, {"out_dtype", "f32"}},
                {{"k_scale_cache", Tensor::full(DType::f32, {1, keys, 1}, 1)},
                 {"v_scale_cache", tensor(DType::f32, {1, keys, 1}, scales)}});
    const Tensor out = tensor(DType::f32, {1, 1, 1}, {sum / total});
    EXPECT_FALSE(judged_form(c, out, kDeclared).failed()) << trial;
    undeclared_failures += judged_form(c, out).failed() ? 1 : 0;
    if (size > 1e-3 && trial % 3 == 0) {
      EXPECT_TRUE(judged_form(c, tensor(DType::f32, {1, 1, 1}, {1.01 * sum / total}), kDeclared).failed())
          << trial;
    }
  }
  EXPECT_GT(undeclared_failures, 0);
}

// The values alternate in sign, and the list has all the positive ones first. A kernel that follows it, and
// stores each half's mean in bf16, errs as no kernel does that takes the keys in order.
TEST(OptInVerdict, AKernelMayFollowTheOrderOfAList) {
  constexpr int64_t kKeys = 4096;
  std::vector<double> values, in_order, by_sign;
  for (int64_t j = 0; j < kKeys; ++j) {
    values.push_back(j % 2 == 0 ? 1 + 0x1p-8 + 0x1p-10 : -1 - 0x1p-8 + 0x1p-10);
    in_order.push_back(static_cast<double>(j));
    by_sign.push_back(static_cast<double>(2 * j < kKeys ? 2 * j : 2 * j - kKeys + 1));
  }
  const auto stored = [](double x) { return decode(kBF16, encode(kBF16, x)); };
  const Tensor out = tensor(DType::f32, {1, 1, 1}, {(stored(values[0]) + stored(values[1])) / 2});
  for (const auto& [list, fails] : {std::pair{by_sign, false}, {in_order, true}}) {
    const Case c = one_row(std::vector<double>(kKeys), tensor(DType::f16, {kKeys}, values),
                           {{"out_dtype", "f32"}}, {{"chosen", tensor(DType::i32, {1, 1, kKeys}, list)}});
    EXPECT_EQ(judged_form(c, out, R"({"weights": "f32", "partials": "bf16"})").failed(), fails);
  }
}

// Otherwise the cheap test could pass what the bound would fail. No FP8 code lies beyond the clamp.
TEST(OptInVerdict, TheCheapAllowanceNeverExceedsTheBound) {
  for (const char* form : {"kv_format=token", "fp8_out=e4m3fn", "chosen=true"}) {
    const CaseSource source = source_of_forms({form, "lq=2", "head_dim=16"});
    for_cases(source, 8, [&](const Case& c) {
      const AttentionArgs args = AttentionArgs::read(c.inputs, c.params);
      const reference::Problem problem =
          reference::attention_problem(args, {}, {}, /*v_scale_on_weights=*/true);
      const auto e = reference::expect(problem, attention_arithmetic(args, source.contract));
      const double limit = problem.scaled_output.value_or(reference::ScaledOutput{}).limit;
      std::vector<int64_t> channels(args.head_dim_v());
      std::iota(channels.begin(), channels.end(), 0);
      for (int64_t row = 0; row < e.rows; ++row) {
        const reference::RowBound bound = e.bound(row, channels);
        for (const int64_t d : channels) {
          const double least = e.least.out_row(row)[d] * (1 - 1e-6);
          ASSERT_LE(std::min(least, limit + e.exact.out_row(row)[d]), bound.out[d].below);
          ASSERT_LE(std::min(least, limit - e.exact.out_row(row)[d]), bound.out[d].above);
        }
      }
    });
  }
}

struct Misstep {
  Names settings;
  std::function<void(Case&)> misread;
  std::string words;  // of the diagnosis
};

std::function<void(Case&)> changing(const std::string& name,
                                    const std::function<double(double, int64_t)>& change) {
  return [=](Case& c) { c.inputs[name] = mapped(c.inputs.at(name), change); };
}

TEST(OptInVerdict, SlipsFailAndAreNamed) {
  const std::vector<Misstep> slips{
      {{"kv_format=nvfp4"},
       changing("v_cache",
                [](double x, int64_t /*i*/) { return std::floor(x / 16) + 16 * std::fmod(x, 16); }),
       "in v_cache, the two codes of each byte are swapped"},
      {{"kv_format=token", "unequal_head_dims=false"},
       [](Case& c) { c.inputs["v_scale_cache"] = c.inputs.at("k_scale_cache"); },
       "k_scale_cache is used in place of v_scale_cache"},
      {{"swizzle_v=true"}, [](Case& c) { c.params.erase("swizzle_v"); }, "swizzle_v is not heeded"},
      {{"fp8_out=e4m3fn"}, [](Case& c) { c.inputs.erase("out_scale"); }, "out_scale is ignored"},
      {{"chunk=8", "chunks_back=2"},
       [](Case& c) { c.params["chunks_back"] = int64_t{1}; },
       "one chunk too few"},
      {{"spans=true"},
       changing("spans", [](double x, int64_t i) { return x - static_cast<double>(i % 2); }),
       "a span's last position is left out"},
      {{"chosen_block=4", "chosen_heads=each"},
       [](Case& c) { c.inputs["chosen"] = c.inputs.at("chosen").slice(1, 0, 1).clone(); },
       "every KV head gets the first one's list"}};
  const Names plain{"kv_format=plain", "cache_layout=none", "fp8_out=none",
                    "chosen=false",    "chunk=0",           "spans=false"};
  for (const Misstep& slip : slips) {
    Names settings = slip.settings;
    for (const std::string& off : plain) {
      const std::string name = off.substr(0, off.find('='));
      if (!settings[0].starts_with(name) && !(name == "kv_format" && settings[0].starts_with("swizzle_v")))
        settings.push_back(off);
    }
    settings.insert(settings.end(), {"dtype=f16", "batch=1", "lq=20", "lk=48", "kv_heads=2", "group=1",
                                     "head_dim=64", "causal=true", "family=normal", "poison=stale",
                                     "bias=none", "custom_mask=false", "top_left=false", "window_left=false",
                                     "alibi=false", "sinks=false", "padding=false", "page_size=16"});
    const CaseSource source = source_of_forms(settings);
    bool has_failed = false;
    for (int64_t index = 0; index < 10 && !has_failed; ++index) {
      Case c = source.build(source.draw_unplanned(index).value());
      Case misread = c;
      slip.misread(misread);
      c.actual = stored_solution(misread);
      const CaseCheck check(c, source.contract);
      const Verdict verdict = check.judge(c.actual);
      has_failed = verdict.failed();
      if (!has_failed) continue;
      const std::string likely = diagnose(check, verdict).likely;
      EXPECT_NE(likely.find(slip.words), std::string::npos) << slip.words << ", but: " << likely;
    }
    EXPECT_TRUE(has_failed) << slip.words;
  }
}

}  // namespace
}  // namespace attncheck::testing
