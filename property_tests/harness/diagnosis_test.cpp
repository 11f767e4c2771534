// `attncheck faults` measures the diagnoses. These tests hold the rules by which one is given or withheld.
#include "faults/search.h"
#include "harness/diagnose/cause_ranking.h"
#include "harness/diagnose/diagnose.h"
#include "property_tests/support/first_failure.h"

namespace attncheck::testing {
namespace {

const Names kSmall{"dtype=bf16", "kv_dtype=bf16", "head_dim=16", "head_dim_v=16",
                   "lq=5",       "lk=40",         "batch=1",     "far_offsets=false"};

CaseSource small_cases(Names settings = {}) {
  settings.insert(settings.end(), kSmall.begin(), kSmall.end());
  return source_of("attention", settings);
}

// A planted fault of the catalogue, or with `variant` that kernel without it.
KernelFn model(const std::string& name, std::optional<faults::Variant> variant = {}) {
  return [backend = std::make_shared<Backend>(faults::backend_name(faults::model_named(name), variant))](
             const Call& call) { return backend->execute(call); };
}

// A right kernel, and then `change`.
KernelFn with_output(const std::function<void(const Tensor&)>& change) {
  return [change, kernel = model("window-too-wide", faults::Variant::without_fault)](const Call& call) {
    CallResult call_result = kernel(call);
    Tensor& out = call_result.outputs.at("out");
    change(out = out.clone());
    return call_result;
  };
}

// The key beyond the window is poison, so the kernel gives NaN until the diagnosis puts a number there.
TEST(Diagnosis, NamesAWindowThatIsTooWideEvenBehindPoison) {
  const CaseResult result =
      first_failure(small_cases({"window_left=7", "page_size=1", "poison=nan"}), model("window-too-wide"));
  EXPECT_EQ(result.verdict.kind, FailureKind::not_finite);
  EXPECT_EQ(result.diagnosis.cause, cause::kWindow) << result.diagnosis.unsure;
  EXPECT_TRUE(result.diagnosis.likely.starts_with("the window is one key too wide"))
      << result.diagnosis.likely;
  EXPECT_NE(result.diagnosis.passes.find("without window_left"), std::string::npos)
      << result.diagnosis.passes;
}

TEST(Diagnosis, TellsAWrongScaleFromLowPrecision) {
  const CaseSource source = small_cases();
  const Diagnosis scale = first_failure(source, model("scale-1-percent-off")).diagnosis;
  EXPECT_EQ(scale.cause, cause::kScale) << scale.likely << scale.unsure;
  const Diagnosis coarse = first_failure(source, model("undeclared-scaled-query")).diagnosis;
  EXPECT_TRUE(coarse.likely.starts_with("lower precision than declared: scale * q is rounded to 16 bits"))
      << coarse.likely;
}

TEST(Diagnosis, GivesThePatternWhereNothingFits) {
  const KernelFn kernel = with_output([](const Tensor& out) { out.write(out.at(0, 0, 1), 77); });
  const Diagnosis found = first_failure(small_cases({"kv_heads=2", "group=1"}), kernel).diagnosis;
  EXPECT_EQ(found.cause, "");
  EXPECT_EQ(found.likely, "");
  EXPECT_TRUE(
      found.unsure.starts_with("no known cause fits; before shrinking, wrong in token 0 of 5; head 0 of 2"))
      << found.unsure;
}

TEST(Diagnosis, NamesNoCauseOfAFailureThatDoesNotRecur) {
  bool is_first = true;
  const KernelFn kernel = with_output([&](const Tensor& out) {
    if (std::exchange(is_first, false)) out.fill(77);
  });
  const Diagnosis found = first_failure(small_cases({"calls=once"}), kernel).diagnosis;
  EXPECT_EQ(found.cause, "");
  EXPECT_TRUE(found.unsure.starts_with("it passed when it was run again")) << found.unsure;
}

TEST(Diagnosis, MakesNoCallOnAPassOrWithoutTime) {
  const CaseSource source = small_cases({"calls=once"});
  for (const bool fails : {false, true}) {
    int calls = 0;
    const KernelFn kernel = with_output([&](const Tensor& out) {
      ++calls;
      if (fails) out.fill(77);
    });
    EXPECT_EQ(run_case(source, 0, kernel, Seconds(fails ? 0 : 10)).verdict.failed(), fails);
    EXPECT_EQ(calls, 1);
  }
}

TEST(Diagnosis, EndsOnTimeAndSurvivesWhatGoesWrongInIt) {
  const CaseSource source = small_cases({"window_left=7"});
  CaseCheck check(source.generate(0), source.contract);
  ASSERT_TRUE(check.run(with_output([](const Tensor& out) { out.fill(77); })).failed());
  const Failure failure{judged_case(check)};
  const KernelFn throws = [](const Call& /*call*/) -> CallResult { throw std::logic_error("planted"); };
  EXPECT_EQ(diagnose(failure, source.contract, throws, Seconds(10)).unsure,
            "the diagnosis broke off: planted");
  EXPECT_TRUE(diagnose(failure, source.contract, throws, Seconds(0))
                  .unsure.starts_with("no known cause fits, but the time ran out"));

  const KernelFn interrupted = [](const Call& /*call*/) -> CallResult { throw Interrupted(); };
  EXPECT_THROW(diagnose(failure, source.contract, interrupted, Seconds(10)), Interrupted);
}

Fit fit(cause::Name cause, Evidence evidence = Evidence::exact, Strength strength = Strength::strong) {
  return {{cause, std::string("claim of ") + cause, "", evidence}, strength};
}

Fit rounding(const std::string& claim, double bits, const std::string& by_dtype = "") {
  return {{cause::kPrecision, claim, "", Evidence::rounding, "fields of " + claim, by_dtype},
          Strength::slight,
          bits};
}

Diagnosis vote(const std::vector<std::vector<Fit>>& cases) {
  CauseRanking ranking;
  for (const std::vector<Fit>& fits : cases) ranking.add(fits);
  return ranking.result();
}

TEST(CauseRanking, NamesOnlyACauseThatHoldsAlone) {
  using namespace cause;
  EXPECT_EQ(vote({{fit(kWindow), fit(kTopLeft)}, {fit(kTopLeft)}}).cause, kTopLeft);
  EXPECT_EQ(vote({{fit(kWindow), fit(kKeysDropped, Evidence::fitted)}}).cause, kWindow);
  EXPECT_EQ(vote({{fit(kWindow)}, {}}).cause, "");
  EXPECT_EQ(vote({{fit(kWindow, Evidence::exact, Strength::slight)}}).cause, "");
  EXPECT_EQ(vote({{fit(kOverflow, Evidence::circumstantial)}}).cause, "");

  const Diagnosis tie = vote({{fit(kWindow), fit(kTopLeft)}, {fit(kWindow), fit(kTopLeft)}});
  EXPECT_EQ(tie.cause, "");
  EXPECT_EQ(tie.unsure, "several causes fit: claim of window; or claim of top-left");

  // One case in four may show a second fault.
  EXPECT_EQ(vote({{fit(kWindow)}, {}, {fit(kWindow)}, {fit(kWindow)}}).cause, kWindow);
}

TEST(CauseRanking, NamesARoundingOnlyIfItIsConfirmedAndExcusesEveryCase) {
  const Fit excuse = rounding("a", 0);
  const Fit half = rounding("b", kConfirmingBits / 2);
  for (const Diagnosis& none : {vote({{excuse}, {excuse}, {excuse}, {excuse}}), vote({{half}}),
                                vote({{half}, {excuse}, {half}, {half}})})
    EXPECT_EQ(none.cause + none.likely + none.unsure, "");
  EXPECT_EQ(vote({{excuse, half}, {excuse, half}}).likely, "b; it passes with fields of b");

  // What is fitted to a row or two may be rounding, if a looser contract excuses the error.
  const Fit on_one_row = fit(cause::kScale, Evidence::fitted, Strength::fair);
  EXPECT_EQ(vote({{on_one_row, excuse}}).unsure,
            "the evidence is too slight to be sure, but this fits: claim of scale");
  EXPECT_EQ(vote({{on_one_row, rounding("b", kConfirmingBits)}}).cause, cause::kPrecision);
  EXPECT_EQ(vote({{on_one_row, excuse}, {on_one_row, excuse}}).cause, cause::kScale);
  EXPECT_EQ(vote({{on_one_row, rounding("b", 1)}, {on_one_row, rounding("b", 1)}}).cause, "");
  EXPECT_EQ(vote({{on_one_row, half}, {on_one_row, half}}).cause, cause::kPrecision);
}

TEST(CauseRanking, DeclaresARoundingOnlyForTheTypesInWhichItWasSeen) {
  const Diagnosis found =
      vote({{rounding("a", 0, "f16")}, {rounding("a", 0, "e5m2")}, {rounding("a", kConfirmingBits, "bf16")}});
  EXPECT_EQ(found.likely, R"(a; it passes with "arithmetic": {"by_dtype": {bf16, f16}})");
}

TEST(CauseRanking, QuotesNoContractUnlessItNamesTheCause) {
  Fit convention = fit(cause::kLseBase);
  convention.declaration = "fields";
  EXPECT_EQ(vote({{convention}}).likely, "claim of lse-base; it passes with fields");
  EXPECT_EQ(vote({{convention, fit(cause::kScale)}}).unsure,
            "several causes fit: claim of lse-base; or claim of scale");
}

TEST(CauseRanking, NamesOnlyAStrongFitForAFile) {
  const auto of_file = [](const Fit& only) {
    CauseRanking ranking;
    ranking.add({only});
    return ranking.result_of_file();
  };
  EXPECT_EQ(of_file(fit(cause::kWindow)).cause, cause::kWindow);
  EXPECT_EQ(of_file(rounding("a", kConfirmingBits)).cause, cause::kPrecision);
  const Diagnosis fair = of_file(fit(cause::kWindow, Evidence::exact, Strength::fair));
  EXPECT_EQ(fair.cause, "");
  EXPECT_EQ(fair.unsure, "one case is too little to be sure, but this fits: claim of window");
  EXPECT_EQ(of_file(fit(cause::kWindow, Evidence::circumstantial)).unsure,
            "no cause is certain, but the output suggests that claim of window");
}

TEST(Diagnosis, PointsToUnusedNaNWithoutAKernel) {
  const CaseSource source = small_cases({"window_left=7", "page_size=1", "poison=nan"});
  const CaseResult result = first_failure(source, model("window-too-wide"));
  const Diagnosis found = diagnose(CaseCheck(result.smallest, source.contract), result.smallest_verdict);
  EXPECT_EQ(found.cause, "");
  EXPECT_TRUE(found.unsure.starts_with("unused memory may be read: it holds NaN at k")) << found.unsure;
}

TEST(Diagnosis, SaysNoMoreOfACrashThanItKnows) {
  const CaseSource source = small_cases({"calls=once"});
  const CaseCheck check(source.generate(0), source.contract);
  Failure crash{{check.record(), Verdict::failure(FailureKind::crash, "signal 11, out of bounds")}};
  const auto diagnosed = [&](Seconds time) { return diagnose(crash, source.contract, nullptr, time); };
  EXPECT_EQ(diagnosed(Seconds(10)).cause, "");
  crash.smallest.verdict.invalid_access = true;
  EXPECT_TRUE(diagnosed(Seconds(10)).likely.ends_with("or through a null pointer"));
  EXPECT_TRUE(diagnosed(Seconds(0)).likely.ends_with("so other causes may fit too)"));
}

TEST(Diagnosis, ComesWithJudgeAndReplay) {
  const ScratchFolder folder;
  const CaseSource source =
      small_cases({"window_left=7", "poison=stale", "family=normal", "custom_mask=false"});
  CaseCheck check(source.generate(0), source.contract);
  ASSERT_TRUE(check.run(model("window-too-wide")).failed());
  save_case(check.record(), folder / "dump.safetensors");
  const Ran judged = attncheck({"judge", folder / "dump.safetensors"});
  EXPECT_EQ(judged.status, 1);
  EXPECT_TRUE(judged.said("likely  the window is one key too wide: the output matches window_left 8"))
      << judged.output;

  const std::vector<std::pair<std::string, std::string>> plants{
      {"wraps-offsets", "is held in 32 bits"},
      {"ignores-strides", "strides are ignored"},
      {"multiplies-empty-states", "unused memory is read: outs["},
      {"skips-empty-rows", "part of an output is never written"}};
  for (const auto& [fault, words] : plants) {
    const std::string backend = library("faulty") + ":" + fault;
    const Ran ran = attncheck(
        {"run", "--backend", backend, "--cases", "13", "--set", "head_dim_v=8", "--out", folder / fault});
    EXPECT_TRUE(ran.said(words)) << ran.output;
    const Ran replayed = attncheck({"replay", folder / fault, "--backend", backend});
    EXPECT_TRUE(replayed.said(words)) << replayed.output;
  }
}

}  // namespace
}  // namespace attncheck::testing
