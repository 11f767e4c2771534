// A contract that the diagnosis quotes must describe the kernel. These tests hold that from both sides: a
// real rounding gets its own field, and a bug that a looser contract would excuse gets none.
#include <array>

#include "core/error.h"
#include "core/indexer/quantize.h"
#include "faults/search.h"
#include "harness/diagnose/diagnose.h"
#include "harness/diagnose/rounder.h"
#include "harness/types/causes.h"
#include "property_tests/support/first_failure.h"

namespace attncheck::testing {
namespace {

// Plain cases of one type, with long rows of few heads.
CaseSource plain_attention(const std::string& dtype, const Names& more = {}) {
  Names settings{"head_dim=32", "head_dim_v=32", "batch=1",     "lq=4",       "kv_heads=1",
                 "group=2",     "num_splits=0",  "form=ragged", "calls=once", "far_offsets=false"};
  settings.insert(settings.end(), more.begin(), more.end());
  return source_of("attention", settings,
                   fmt::format(R"({{"supports": {{"dtype": "{0}", "kv_dtype": "{0}", "lk": {{"max": 700}},)"
                               R"("other_out_dtype": false, "omits": ["lse"]}}}})",
                               dtype));
}

// With time enough that a slow machine gets the same results.
CaseResult diagnosed(const CaseSource& source, const KernelFn& kernel) {
  return first_failure(source, kernel, Seconds(300));
}

KernelFn catalogued(const std::string& name) {
  return [backend = std::make_shared<Backend>(faults::backend_name(faults::model_named(name)))](
             const Call& call) { return backend->execute(call); };
}

// The reference on a call that `misread` has altered, rounded to the outputs' types as a kernel's would be.
KernelFn rounded_reference(const std::function<void(Call&)>& misread) {
  return [exact = misreading(misread)](const Call& call) {
    const Tensors numbers = exact(call).outputs;
    Tensors outputs;
    for (const auto& [name, output] : call.outputs) {
      const Tensor flat = numbers.at(name).reshaped({output.numel()});
      outputs[name] = mapped(output, [&](double /*x*/, int64_t i) { return flat.real(i); });
    }
    return CallResult{{}, outputs};
  };
}

Tensors stored_reference(const Call& call) {
  return rounded_reference([](Call& /*call*/) {})(call).outputs;
}

::testing::AssertionResult advises(const Diagnosis& found, const std::string& fields) {
  if (found.cause == cause::kPrecision && found.likely.find(fields) != std::string::npos)
    return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "not " << fields << ", but: " << found.likely << found.unsure;
}

::testing::AssertionResult gives_no_advice(const CaseResult& result) {
  if (!result.verdict.failed()) return ::testing::AssertionFailure() << "no case failed";
  const Diagnosis& found = result.diagnosis;
  const std::string text = result.smallest_verdict.detail + "; " + found.likely + found.unsure;
  if (found.cause != cause::kPrecision && text.find("\":") == std::string::npos)
    return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << text;
}

TEST(Advice, NamesTheFieldOfEachRoundingInASoftmax) {
  const std::vector<std::array<std::string, 3>> kernels{
      {"scaled-query", "bf16", R"({"query": "input"})"},
      {"logits-in-16-bits", "bf16", R"({"query": "input", "kv": "input"})"},
      {"fp8-weights", "bf16", R"({"weights": "e4m3fn", "weight_scale": 256})"},
      {"truncation", "bf16", R"({"truncated": ["weights", "out"]})"},
      {"bf16-partials", "f16", R"({"partials": "bf16"})"},
      {"f16-accumulator", "f16", R"({"value_accumulator": "f16"})"},
      {"bf16-accumulator", "bf16", R"({"value_accumulator": "bf16"})"},
      {"narrow-accumulator", "f32", R"({"accumulator_bits": 14, "accumulator_span": 128})"},
      {"flushed-subnormals", "f16", R"({"flushes_subnormals": true})"},
      {"undeclared-tf32", "f32", R"({"query": "tf32", "kv": "tf32", "weights": "tf32"})"}};
  for (const auto& [name, dtype, fields] : kernels)
    EXPECT_TRUE(advises(diagnosed(plain_attention(dtype), catalogued(name)).diagnosis, fields)) << name;
}

TEST(Advice, KeepsTheRoundingOfAnFp8CacheFromOtherCaches) {
  const CaseSource source =
      source_of("attention", {"dtype=bf16", "kv_dtype=e4m3fn", "descale=tensor", "head_dim=32",
                              "head_dim_v=32", "batch=1", "lq=4", "lk=200", "form=ragged", "calls=once",
                              "far_offsets=false", "other_out_dtype=false"});
  const KernelFn descales_first = rounded_reference([](Call& call) {
    for (const std::string name : {"k", "v"}) {
      const auto given = call.inputs.extract(name + "_descale");
      const double descale = given ? given.mapped().real(0) : 1;
      const Tensor& codes = call.inputs.at(name);
      const Tensor flat = codes.reshaped({codes.numel()});
      call.inputs[name] = mapped(Tensor::zeros(DType::bf16, codes.shape),
                                 [&](double /*x*/, int64_t i) { return flat.real(i) * descale; });
    }
  });
  EXPECT_TRUE(advises(diagnosed(source, descales_first).diagnosis,
                      R"("arithmetic": {"by_kv_dtype": {"e4m3fn": {"kv": "input"}}})"));
}

TEST(Advice, NamesARoundingWithoutAKernel) {
  const CaseSource source = plain_attention(
      "f16", {"family=offset", "lk=500", "custom_mask=false", "sinks=false", "window_left=-1", "alibi=none"});
  CaseCheck check(source.generate(0), source.contract);
  ASSERT_TRUE(check.run(catalogued("f16-accumulator")).failed());
  EXPECT_TRUE(advises(diagnose({judged_case(check)}, source.contract, nullptr, Seconds(300)),
                      R"({"value_accumulator": "f16"})"));
}

TEST(Advice, NamesARoundingInALargeDump) {
  const CaseSource source =
      source_of("attention", {"dtype=bf16", "kv_dtype=bf16", "family=sharp", "batch=1", "lq=130", "lk=130",
                              "kv_heads=1", "group=4", "head_dim=96", "head_dim_v=64", "form=ragged",
                              "calls=once", "far_offsets=false", "softcap=false", "custom_mask=false",
                              "sinks=false", "window_left=-1", "alibi=none", "other_out_dtype=false"});
  CaseCheck check(source.generate(0), source.contract);
  ASSERT_TRUE(check.run(catalogued("scaled-query")).failed());
  EXPECT_TRUE(advises(diagnose({judged_case(check)}, source.contract, nullptr, Seconds(300)),
                      R"({"query": "input"})"));
}

TEST(Advice, NamesRoundingsOutsideASoftmax) {
  const auto found = [](const std::string& op, const KernelFn& kernel, const Names& settings) {
    return diagnosed(source_of(op, settings), kernel).diagnosis;
  };
  EXPECT_TRUE(
      advises(found("index_logits", catalogued("logits-bf16-products"), {"dtype=f16", "lq=2", "lk=90"}),
              R"({"partials": "bf16"})"));
  EXPECT_TRUE(advises(found("topk", catalogued("scores-compared-in-16-bits"), {}), "compared in f16"));

  const KernelFn truncates = [](const Call& call) {
    const Tensor exact = reference_for(call).at("y");
    const Tensor y = call.outputs.at("y").clone();
    const Rounder chop = Rounder::to(format_of(y.dtype), true);
    for (int64_t t = 0; t < y.shape[0]; ++t) {
      for (int64_t c = 0; c < y.shape[1]; ++c) y.write(y.at(t, c), chop(exact.real(t, c)));
    }
    return CallResult{{}, {{"y", y}}};
  };
  EXPECT_TRUE(advises(found("hadamard", truncates, {"dtype=bf16"}), R"({"truncated": ["out"]})"));

  const KernelFn narrow_gate = rounded_reference([](Call& call) {
    Tensor& weights = call.inputs.at("w_gate");
    weights = mapped(weights, [](double x, int64_t /*i*/) { return Rounder::to(kBF16)(x); });
  });
  EXPECT_TRUE(advises(found("index_project", narrow_gate, {"tokens=4"}), R"({"weights": "bf16"})"));
}

// Each is a right kernel but for an error of about the size of a rounding, which some looser contract
// excuses.
TEST(Advice, IsWithheldFromSmallBugs) {
  using Bug = std::function<void(Call&)>;
  const auto changed = [](const char* name, const std::function<double(double, int64_t)>& change) {
    return Bug([=](Call& call) { call.inputs.at(name) = mapped(call.inputs.at(name), change); });
  };
  const std::vector<std::pair<const char*, Bug>> bugs{
      {"values shrink, as under truncation", changed("v", [](double x, int64_t /*i*/) { return x * 0.998; })},
      {"some values are stale",
       changed("v", [](double x, int64_t i) { return i % 997 == 40 ? x + 0.05 : x; })},
      {"a channel of K is off",
       changed("k", [](double x, int64_t i) { return i % 32 == 7 ? x * 1.01 : x; })}};
  for (const auto& [name, bug] : bugs) {
    for (const char* dtype : {"f16", "f32"})
      EXPECT_TRUE(gives_no_advice(diagnosed(plain_attention(dtype), rounded_reference(bug)))) << name;
  }
  EXPECT_TRUE(
      gives_no_advice(diagnosed(plain_attention("bf16", {"lk=600"}), catalogued("last-key-dropped"))));
  EXPECT_TRUE(gives_no_advice(diagnosed(source_of("topk"), catalogued("bin-buffer-of-4096"))));
}

TEST(Advice, NamesAlibiThatLeavesTheSinkBehind) {
  const CaseResult result = diagnosed(plain_attention("f16", {"alibi=head", "sinks=true", "causal=true"}),
                                      catalogued("alibi-leaves-sink"));
  EXPECT_TRUE(gives_no_advice(result));
  EXPECT_TRUE(result.diagnosis.likely.starts_with("ALiBi shifts a row's keys, but not its sink"))
      << result.diagnosis.likely << result.diagnosis.unsure;
}

KernelFn quantizer_by(const std::function<double(float, float)>& quotient) {
  return [quotient](const Call& call) {
    const auto args = QuantizeArgs::read(call.inputs, call.params);
    const Tensors outputs = stored_reference(call);
    const Tensor& codes = outputs.at("codes");
    for (int64_t t = 0; t < args.tokens(); ++t) {
      for (int64_t c = 0; c < codes.shape[1]; ++c) {
        const auto scale = static_cast<float>(outputs.at("scales").real(t, c / args.block));
        codes.write(codes.at(t, c), quotient(static_cast<float>(args.x.real(t, c)), scale));
      }
    }
    return CallResult{{}, outputs};
  };
}

TEST(Advice, TellsAReciprocalFromAWrongRuleForTies) {
  const CaseSource source = source_of("quantize", {"tokens=4", "blocks=2", "pow2_scale=false"});
  const KernelFn reciprocal = quantizer_by([](float x, float scale) { return x * (1 / scale); });
  EXPECT_TRUE(advises(diagnosed(source, reciprocal).diagnosis, R"({"scaling": "reciprocal"})"));
  const KernelFn ties_away = quantizer_by([](float x, float scale) { return (x / scale) * (1 + 0x1p-30); });
  EXPECT_TRUE(gives_no_advice(diagnosed(source, ties_away)));
}

// The reference, with each LSE changed. NaN leaves one unwritten.
KernelFn with_lse(const std::function<double(double)>& change) {
  return [change](const Call& call) {
    Tensors outputs = stored_reference(call);
    const Tensor lse = call.outputs.at("lse").clone();
    for (int64_t i = 0; i < lse.numel(); ++i) {
      const int64_t t = i / lse.shape[1];
      const int64_t h = i % lse.shape[1];
      if (const double x = change(outputs.at("lse").real(t, h)); !std::isnan(x)) lse.write(lse.at(t, h), x);
    }
    outputs["lse"] = lse;
    return CallResult{{}, outputs};
  };
}

TEST(Advice, OffersOmitsOnlyForAnOutputThatIsNeverWritten) {
  const CaseSource source = source_of("merge_states", {"head_dim_v=8", "far_offsets=false"});
  const Diagnosis never = diagnosed(source, with_lse([](double /*lse*/) { return kNaN; })).diagnosis;
  EXPECT_TRUE(never.likely.ends_with(R"(declares "omits": ["lse"])")) << never.likely << never.unsure;
  EXPECT_TRUE(
      gives_no_advice(diagnosed(source, with_lse([](double lse) { return std::isinf(lse) ? kNaN : lse; }))));
}

TEST(Advice, NeverOffersAnyLseForAnEmptyRow) {
  const CaseSource source = source_of("attention", {"empty_rows=true", "sinks=false", "lk=3", "head_dim=8"});
  const auto for_empty = [&](double value) {
    return diagnosed(source, with_lse([=](double lse) { return std::isinf(lse) ? value : lse; }));
  };
  EXPECT_TRUE(gives_no_advice(for_empty(3.5)));
  EXPECT_TRUE(for_empty(0).diagnosis.likely.ends_with(R"({"empty_lse": "0"})"));
}

}  // namespace
}  // namespace attncheck::testing
