// MXFP4, shuffled and plain caches, compressed keys, bf16 scores and `expand`: their rules, verdicts and
// causes.
#include <array>
#include <span>

#include "core/indexer/index_logits.h"
#include "core/microscaling.h"
#include "harness/diagnose/rerunner.h"
#include "property_tests/indexer/runs.h"
#include "property_tests/support/first_failure.h"

namespace attncheck::testing {
namespace {

const Value kMxfp4Format = std::string("mxfp4");
const Value kShuffledIndexLayout = std::string("shuffled");

CaseSource index_cases(const std::string& op, const std::string& supports) {
  return source_of(op, {}, fmt::format(R"({{"supports": {{{}}}}})", supports));
}

CaseSource logits_cases(const std::string& forms) {
  return index_cases("index_logits",
                     forms + R"(, "heads": {"max": 8}, "head_dim": [64, 128], "lq": {"max": 4},
                                               "lk": {"max": 200}, "long_context": false, "far_offsets": false)");
}

Tensor equal_bytes(const Shape& shape, double value) { return Tensor::full(DType::u8, shape, value); }

::testing::AssertionResult refuses_index_param(Case c, const std::string& name, const Value& value,
                                               const std::string& text) {
  c.params[name] = value;
  return rejects([&] { CaseCheck(c, operation_named(c.op).contract("")); }, text);
}

// The reference on a changed call, with its result in the type that the call asks for.
KernelFn logits_misreading(const std::function<void(Call&)>& misread) {
  return [=](const Call& call) {
    CallResult result = misreading(misread)(call);
    const Tensor exact = result.outputs.at("logits");
    const Tensor logits = result.outputs["logits"] =
        Tensor::zeros(call.outputs.at("logits").dtype, exact.shape);
    std::vector<double> row(exact.shape[1]);
    for (int64_t t = 0; t < exact.shape[0]; ++t) {
      exact.read_row(exact.at(t), row.data());
      logits.write_row(logits.at(t), row.data());
    }
    return result;
  };
}

// Changes each row of the codes, or of the scales, of a call's MXFP4 keys.
KernelFn on_key_bytes(bool scales, void (*change)(std::span<std::byte>)) {
  return logits_misreading([=](Call& call) {
    const KeyPages keys = IndexLogitsArgs::read(call.inputs, call.params).keys;
    const Tensor& bytes = scales ? *keys.scale_bytes : keys.codes;
    for (int64_t slot = 0; slot < bytes.shape[0] * bytes.shape[1]; ++slot)
      change({bytes.at(slot / bytes.shape[1], slot % bytes.shape[1]), static_cast<size_t>(bytes.shape[2])});
  });
}

::testing::AssertionResult fails_as_if(const CaseSource& source, const KernelFn& kernel,
                                       const std::string& claim) {
  const CaseResult found = first_failure(source, kernel, Seconds(5));
  if (!found.verdict.failed()) return ::testing::AssertionFailure() << "it passes";
  const std::string said = found.diagnosis.likely + found.diagnosis.unsure;
  return said.find(claim) != std::string::npos ? ::testing::AssertionSuccess()
                                               : ::testing::AssertionFailure() << said;
}

Tensor values_of_mxfp4(const Tensor& codes, const Tensor& scales) {
  const Tensor flat = codes.reshaped({codes.numel()});
  const Tensor flat_scales = scales.reshaped({scales.numel()});
  std::vector<double> values;
  for (int64_t i = 0; i < 2 * flat.numel(); ++i) {
    const auto code = static_cast<uint32_t>(flat.integer(i / 2) >> (i % 2 * 4) & 15);
    values.push_back(e2m1::decode(code) * e8m0::decode(flat_scales.integer(i / 32)));
  }
  Shape shape = codes.shape;
  shape.back() *= 2;
  return tensor(DType::bf16, shape, values);
}

TEST(Mxfp4Logits, AreThoseOfTheValues) {
  for_cases(logits_cases(R"("mxfp4": true, "form": "ragged")"), 8, [](const Case& c) {
    Case plain = c;
    for (const std::string name : {"q", "k"}) {
      plain.inputs[name] = values_of_mxfp4(c.inputs.at(name), c.inputs.at(name + "_scale"));
      plain.inputs.erase(name + "_scale");
    }
    const Operation& op = operation_named(c.op);
    EXPECT_TRUE(close(op.reference(c), op.reference(plain)));
  });
}

TEST(Mxfp4Logits, ARightKernelPassesEvenIfItReadsTheLeastScaleAsZero) {
  const KernelFn kernel = on_key_bytes(false, [](std::span<std::byte>) {});
  const CaseSource source = logits_cases(R"("mxfp4": true, "out_dtype": "any", "ratio": "any")");
  EXPECT_EQ(run_until_failure(source, kernel, cases(12)).failure, "");

  const Case tiny{"index_logits",
                  {},
                  {{"q", equal_bytes({1, 1, 16}, 0x77)},
                   {"q_scale", equal_bytes({1, 1, 1}, 227)},
                   {"k", equal_bytes({1, 16}, 0x77)},
                   {"k_scale", equal_bytes({1, 1}, 0)},
                   {"ks", ints({0})},
                   {"ke", ints({1})}}};
  const double exact = 32 * 36 * 0x1p-27;
  const auto fails = [&](double logit) {
    return verdict_on(tiny, {{"logits", tensor(DType::f32, {1, 1}, {logit})}}).failed();
  };
  EXPECT_FALSE(fails(exact));
  EXPECT_FALSE(fails(0));
  EXPECT_TRUE(fails(3 * exact));
}

TEST(Mxfp4Logits, MisreadKeysGetTheirCause) {
  const CaseSource source = logits_cases(R"("mxfp4": true)");
  const auto swap = [](std::span<std::byte> codes) {
    for (std::byte& pair : codes) pair = pair << 4 | pair >> 4;
  };
  EXPECT_TRUE(fails_as_if(source, on_key_bytes(false, swap), "the two codes in a byte are swapped"));
  const auto first = [](std::span<std::byte> scales) { std::ranges::fill(scales, std::byte{scales[0]}); };
  EXPECT_TRUE(fails_as_if(source, on_key_bytes(true, first), "the first scale of a key"));
}

TEST(LogitsVerdict, CatchesFaultsOfTheOptions) {
  const auto without = [](const char* name) {
    return logits_misreading([=](Call& call) { call.params.erase(name); });
  };
  EXPECT_TRUE(fails_as_if(logits_cases(R"("layout": "shuffled", "poison": "stale")"), without("layout"),
                          "layout is ignored"));
  const KernelFn one_token_late = logits_misreading([](Call& call) {
    call.inputs["seq_lens"] =
        mapped(call.inputs["seq_lens"], [](double n, int64_t) { return std::max(n - 1, 0.0); });
  });
  EXPECT_NE(run_until_failure(logits_cases(R"("ratio": 4)"), one_token_late, 20).failure, "");
  const KernelFn slip = logits_misreading([](Call& call) {
    call.inputs["weights"] = mapped(call.inputs["weights"], [](double w, int64_t) { return w * 1.01; });
  });
  EXPECT_NE(run_until_failure(logits_cases(R"("out_dtype": "bf16")"), slip, 20).failure, "");
}

// Both weighted terms round away from 0 in bf16 by nearly half a unit, and then nearly cancel.
TEST(LogitsVerdict, Bf16LogitsMayRoundEachWeightedTermToThePartials) {
  const auto in_bf16 = [](double x) { return decode(kBF16, encode(kBF16, x)); };
  const double q = 1 + 0x1p-7;
  const std::array<double, 2> k{1.4921875, 1.5};
  Case c{"index_logits",
         {{"out_dtype", std::string("bf16")}},
         {{"q", tensor(DType::bf16, {1, 2, 2}, {q, 0, 0, q})},
          {"k", tensor(DType::bf16, {1, 2}, {k[0], k[1]})},
          {"ks", ints({0})},
          {"ke", ints({1})}}};
  int64_t needed = 0;  // of the weights for which the declaration matters
  for (int step = 0; step < 30; ++step) {
    const double w = 0.67 + 0.001 * step;
    c.inputs["weights"] = tensor(DType::f32, {1, 2}, {w, -w});
    const double stored = c.inputs["weights"].real(0, 0);
    const double logit = in_bf16(stored * in_bf16(q * k[0])) - in_bf16(stored * in_bf16(q * k[1]));
    const Tensors actual{{"logits", tensor(DType::bf16, {1, 1}, {logit})}};
    EXPECT_FALSE(verdict_on(c, actual, R"({"arithmetic": {"partials": "bf16"}})").failed()) << w;
    needed += verdict_on(c, actual).failed() ? 1 : 0;
  }
  EXPECT_GT(needed, 0);
}

TEST(LogitsValidation, SaysWhatIsWrongWithTheNewerForms) {
  const Case paged{"index_logits",
                   {{"ratio", int64_t{4}}},
                   {{"q", equal_bytes({1, 1, 16}, 1)},
                    {"q_scale", equal_bytes({1, 1, 1}, 127)},
                    {"cache", equal_bytes({1, 34}, 127)},
                    {"block_table", ints({0, -1}).reshaped({1, 2})},
                    {"seq_lens", ints({11})},
                    {"cu_seqlens_q", ints({0, 1})}}};
  EXPECT_TRUE(refuses(paged, "seq_lens", ints({12}), "block_table[0][1] is -1"));
  EXPECT_TRUE(refuses(paged, "seq_lens", ints({20}),
                      "(seq_lens // ratio)[0] is 5, but block_table holds 2 pages of 2"));
  EXPECT_TRUE(refuses(paged, "seq_lens", ints({-1}), "seq_lens[0] is -1"));
  EXPECT_TRUE(refuses(paged, "cache", equal_bytes({1, 34}, 255),
                      "key 0 of request 0 (cache page 0, offset 0) has a scale"));
  EXPECT_TRUE(refuses(paged, "cache", equal_bytes({1, 36}, 1), "multiple of d/2 + d/32 = 17"));
  EXPECT_TRUE(refuses(paged, "q_scale", equal_bytes({1, 1, 1}, 255), "q_scale[0,0] holds the byte 255"));
  EXPECT_TRUE(refuses(paged, "q", equal_bytes({1, 1, 8}, 1), "must be a multiple of 16"));
  EXPECT_TRUE(refuses(paged, "q", Tensor::zeros(DType::e4m3fn, {1, 1, 32}), "'q_scale' is for a q in MXFP4"));
  EXPECT_TRUE(refuses_index_param(paged, "layout", kShuffledIndexLayout, "is for FP8 keys"));
  EXPECT_TRUE(refuses_index_param(paged, "ratio", int64_t{0}, "parameter 'ratio' is 0"));
  EXPECT_TRUE(refuses_index_param(paged, "out_dtype", std::string("f16"), "one of f32, bf16"));

  const Case ragged{"index_logits",
                    {},
                    {{"q", paged.inputs.at("q")},
                     {"q_scale", paged.inputs.at("q_scale")},
                     {"k", equal_bytes({2, 16}, 1)},
                     {"k_scale", tensor(DType::u8, {2, 1}, {127, 255})},
                     {"ks", ints({0})},
                     {"ke", ints({1})}}};
  EXPECT_TRUE(refuses(ragged, "ke", ints({2}), "k_scale[1] holds the byte 255"));
  EXPECT_TRUE(refuses_index_param(ragged, "ratio", int64_t{2}, "'ratio' is for a cache"));
}

TEST(Mxfp4, TiesGoToTheEvenCodeAndZerosKeepTheirSign) {
  std::vector<double> x{6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.1, -5};
  x.resize(64);
  x.push_back(6 + 0x1p-20);
  x.resize(96);
  const Case c{"quantize", {{"format", kMxfp4Format}}, {{"x", tensor(DType::f32, {1, 96}, x)}}};
  std::vector<double> codes{0x07, 0x22, 0x44, 0x66, 0xe8};
  codes.resize(32);
  codes.push_back(0x05);
  codes.resize(48);
  Tensors wanted{{"codes", tensor(DType::u8, {1, 48}, codes)},
                 {"scales", tensor(DType::u8, {1, 3}, {127, 1, 128})}};
  EXPECT_TRUE(close(operation_named(c.op).reference(c), wanted));
  EXPECT_FALSE(verdict_on(c, wanted).failed());
  *wanted["codes"].at(0, 1) = std::byte{0x21};  // 0.75 rounded toward 0
  EXPECT_TRUE(verdict_on(c, wanted).detail.starts_with("row 0, block 0: code 2"))
      << verdict_on(c, wanted).detail;

  EXPECT_TRUE(refuses_index_param(c, "block", int64_t{16}, "MXFP4 has blocks of 32"));
  EXPECT_TRUE(refuses_index_param(c, "pow2_scale", false, "MXFP4's scales are powers of two"));
  EXPECT_TRUE(refuses(c, "x", Tensor::zeros(DType::f32, {1, 48}), "must divide the width of x, 48"));
}

TEST(IndexCacheWrite, WrongLayoutsAndStrayBytesFail) {
  const CaseSource shuffled =
      index_cases("write_index_cache", R"("layout": "shuffled", "tokens": {"max": 9})");
  EXPECT_EQ(run_until_failure(shuffled, misreading([](Call&) {}), 8).failure, "");
  EXPECT_TRUE(fails_as_if(shuffled, misreading([](Call& call) { call.params.erase("layout"); }),
                          "layout is ignored"));

  const Case c{"write_index_cache",
               {{"format", kMxfp4Format}},
               {{"k", Tensor::full(DType::bf16, {1, 64}, 3)},
                {"slot_mapping", ints({0})},
                {"cache", equal_bytes({1, 68}, 9)}}};
  const auto detail_with_byte = [&](int64_t at) {
    const Tensors actual = operation_named(c.op).reference(c);
    *actual.at("cache").at(0, at) ^= std::byte{1};
    return verdict_on(c, actual).detail;
  };
  EXPECT_TRUE(
      detail_with_byte(16).starts_with("cache, slot 0 (page 0, offset 0), from k[0], block 1: code 0"));
  EXPECT_TRUE(
      detail_with_byte(65).starts_with("cache, slot 0 (page 0, offset 0), from k[0], block 1: the scale"));
  EXPECT_TRUE(detail_with_byte(32).starts_with("a code of cache changed in slot 1"));
  EXPECT_TRUE(detail_with_byte(66).starts_with("a scale of cache changed in slot 1"));
  EXPECT_TRUE(refuses(c, "k", Tensor::zeros(DType::bf16, {1, 48}), "multiple of 32 for MXFP4"));

  const Case fp8{
      c.op,
      {},
      {{"k", c.inputs.at("k")}, {"slot_mapping", ints({0})}, {"cache", equal_bytes({1, 8 * 68}, 0)}}};
  EXPECT_TRUE(
      refuses_index_param(fp8, "layout", kShuffledIndexLayout, "the page size is 8 and the head size 64"));
}

// Tokens 0 to 8 make up three places, and 9 and 10 are the open group.
Case expanding_topk() {
  return {"topk",
          {{"k", int64_t{2}}, {"expand", int64_t{3}}},
          {{"logits", tensor(DType::bf16, {1, 3}, {5, 1, 9})},
           {"lengths", ints({3})},
           {"positions", ints({10})}}};
}

TEST(TopkVerdict, SaysWhatIsWrongWithAnExpandedRow) {
  const auto says = [](const std::vector<int64_t>& indices) {
    const std::string detail =
        verdict_on(expanding_topk(), {{"indices", ints(indices).reshaped({1, 8})}}).detail;
    return detail.substr(0, detail.find(';'));
  };
  EXPECT_EQ(says({0, 1, 2, 6, 7, 8, 9, 10}), "");
  EXPECT_EQ(says({6, 7, 8, 0, 1, 2, 9, 10}), "");
  EXPECT_EQ(says({6, 8, 7, 0, 1, 2, 9, 10}), "indices[0,1] is 8, expected 7, token 1 of its group");
  EXPECT_EQ(says({6, 7, 8, 0, 1, 2, 9, -1}), "indices[0,7] is -1, expected 10, token 1 of the open group");
  EXPECT_EQ(says({6, 7, 8, 1, 2, 3, 9, 10}),
            "indices[0,3] is 1, expected the first token of one of the row's 3 groups");
  EXPECT_EQ(says({6, 7, 8, 3, 4, 5, 9, 10}),
            "indices[0,3] is 3, with a score of 1, but 0 is left out with 5");
}

TEST(TopkVerdict, AMissingOpenGroupGetsItsCause) {
  const KernelFn kernel = misreading([](Call& call) {
    call.inputs["positions"] = mapped(call.inputs["positions"], [](double p, int64_t) {
      return std::max(std::floor((p + 1) / 4), 1.0) * 4 - 1;
    });
  });
  const CaseSource source = index_cases("topk", R"("expand": 4, "k": {"max": 20}, "length": {"max": 99})");
  EXPECT_TRUE(fails_as_if(source, kernel, "the open group"));
}

TEST(TopkValidation, SaysWhatIsWrongWithExpand) {
  Case c = expanding_topk();
  EXPECT_TRUE(refuses(c, "positions", ints({7}),
                      "lengths[0] is 3, but positions[0] is 7, which ends only 2 groups of 3"));
  EXPECT_TRUE(refuses(c, "positions", ints({-1}), "positions[0] is -1"));
  EXPECT_TRUE(refuses(c, "offsets", ints({INT32_MAX - 9}), "offsets[0] is 2147483638"));
  EXPECT_TRUE(refuses_index_param(c, "expand", int64_t{0}, "parameter 'expand' is 0"));

  c.inputs["lengths"] = ints({1});  // so that tokens 3 to 8 are not listed
  c.inputs["cu_seqlens_q"] = ints({0, 1});
  const auto table = [](const std::vector<int64_t>& slots) {
    return ints(slots).reshaped({1, std::ssize(slots)});
  };
  EXPECT_TRUE(
      refuses(c, "page_table", table({5, 4, 3, -1, -1, -1, -1, -1, -1, 2}), "row 0 may list token 10"));
  EXPECT_TRUE(refuses(c, "page_table", table({5, 4, 3, -1, -1, -1, -1, -1, -1, 2, 4}), "are both 4"));
  c.inputs["page_table"] = table({5, 4, 3, -1, -1, -1, -1, -1, -1, 2, 7});
  EXPECT_FALSE(verdict_on(c, {{"indices", table({5, 4, 3, 2, 7, -1, -1, -1})}}).failed());
  c.inputs.erase("positions");
  EXPECT_TRUE(refuses(c, "lengths", ints({1}), "needs the input 'positions'"));
}

}  // namespace
}  // namespace attncheck::testing
