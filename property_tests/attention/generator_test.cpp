#include <set>

#include "core/attention/request.h"
#include "core/error.h"
#include "faults/search.h"
#include "harness/generate/placement_spec.h"
#include "property_tests/support/support.h"

namespace attncheck::testing {
namespace {

std::string bytes_of(const Case& c) {
  std::string bytes;
  write_case(c, [&](const void* data, int64_t size) { bytes.append(static_cast<const char*>(data), size); });
  return bytes;
}

TEST(Generator, ACaseDependsOnSeedAndIndexAlone) {
  CaseSource source = source_of("attention");
  const std::string seventh = bytes_of(source.generate(7));
  EXPECT_NE(bytes_of(source.generate(8)), seventh);
  EXPECT_EQ(bytes_of(source.generate(7)), seventh);
  ++source.seed;
  EXPECT_NE(bytes_of(source.generate(7)), seventh);
}

TEST(Generator, QuickRunsReachTheEdgesAndTheLongContexts) {
  const CaseSource source = source_of("attention");
  std::map<std::string, int64_t> seen;
  for (int64_t index = 0; index < 400; ++index) {
    std::set<std::string> setting_values;
    for (const auto& [name, value] : CaseCheck(source.generate(index), source.contract).setting_values())
      setting_values.insert(name + "=" + to_string(value));
    for (const std::string& trait : setting_values) ++seen[trait];
  }
  EXPECT_GE(seen["many_tiles=true"], 40);
  EXPECT_GE(seen["long_context=true"], 8);
  for (const char* edge : {"batch=0",        "lq=0",        "lk=0",
                           "lk=1",           "lq=5",        "lq=8",
                           "lk=15",          "lk=16",       "lk=17",
                           "lk=63",          "lk=65",       "group=5",
                           "group=7",        "group=17",    "head_dim=192",
                           "head_dim=256",   "page_size=1", "lq_above_lk=true",
                           "padding=true",   "dtype=f32",   "infinite_sinks=true",
                           "mask_dtype=bool"}) {
    EXPECT_GT(seen[edge], 0) << edge;
  }
}

TEST(Generator, CasesStayInsideAContract) {
  for (
      const char* contract : {
          R"({"supports": {"dtype": "f16", "kv_dtype": "f16", "form": "block_table", "page_size": [16, 32], "lq": 1, "head_dim": [64, 80],
               "unequal_head_dims": false, "alibi": false, "softcap": false, "custom_mask": false, "empty_rows": false, "strided": false,
               "far_offsets": false, "finite_unused": ["v_cache", "block_table"], "alignment": 16}})",
          R"({"supports": {"descale": ["none", "tensor"], "window_left": {"min": -1, "max": 7}, "lk": {"min": 3, "max": 90}, "batch": {"min": 2},
               "head_dim": {"multiple_of": 24}, "padding": false, "shared_pages": false, "strided": false}})",
          R"({"conventions": {"causal": "top_left"}})"}) {
    const CaseSource source = source_of("attention", {}, contract);
    for_cases(source, 80, [&](const Case& c) { EXPECT_EQ(CaseCheck(c, source.contract).unsupported(), ""); });
  }
}

TEST(Generator, SettingsHoldInEveryCase) {
  const CaseSource source = source_of("attention", {"page_size=7", "kv_dtype=e5m2", "window_left=15",
                                                    "softcap=true", "head_dim=20", "lq=3", "positions=true"});
  for_cases(source, 40, [&](const Case& c) {
    const AttentionArgs args = AttentionArgs::read(c.inputs, c.params);
    EXPECT_EQ(args.paging.page_size, 7);
    EXPECT_EQ(args.k.dtype, DType::e5m2);
    EXPECT_EQ(args.window_left, 15);
    EXPECT_GT(args.softcap, 0);
    EXPECT_EQ(args.head_dim(), 20);
    EXPECT_TRUE(args.positions);
    for (const Request& request : requests_of(args)) EXPECT_EQ(request.queries, 3);
  });
}

TEST(Generator, UnusualSettingsCanBeMet) {
  for (const Names& settings : {Names{"many_tiles=false"},
                                {"kv_dtype=bf16", "descale=request"},
                                {"lq_above_lk=true", "empty_rows=false"}}) {
    const CaseSource source = source_of("attention", settings, R"({"supports": {"wide_descale": "any"}})");
    for_cases(source, 2, [&](const Case& c) {
      EXPECT_EQ(source.allowed.first_outside(CaseCheck(c, source.contract).info().setting_values),
                std::nullopt);
    });
    EXPECT_NO_THROW(source.generate(3));  // the index of a long context
  }
}

TEST(Generator, AnIdleBatchMayHavePagesPastTheBudget) {
  for_cases(source_of("attention", {"batch=0", "page_size=65536", "kv_heads=1", "head_dim=8"}), 2,
            [](const Case& c) {
              const AttentionArgs args = AttentionArgs::read(c.inputs, c.params);
              EXPECT_EQ(args.batch(), 0);
              EXPECT_EQ(args.paging.page_size, 65536);
            });
}

TEST(Generator, ImpossibleSettingsAreNamed) {
  EXPECT_TRUE(rejects([] { source_of("attention", {"form=ragged", "page_size=16"}).generate(0); },
                      "'page_size' conflicts"));
  EXPECT_TRUE(rejects([] { source_of("attention", {"dtype=f32"}, R"({"supports": {"dtype": "f16"}})"); },
                      "contract rules that out"));
  EXPECT_TRUE(rejects([] { source_of("attention", {"page_size=67108864"}); }, "numbers in a case"));
  EXPECT_TRUE(rejects([] { source_of("attention", {"pagesize=4"}); }, "did you mean 'page_size'"));
}

TEST(Generator, UnusualInputGoesOnlyToAContractThatNamesIt) {
  const Contract usual = operation_named("attention").contract("");
  for (const auto& [name, value] : {std::pair{"sink_dtype", "bf16"},
                                    {"alibi_dtype", "f16"},
                                    {"mixed_indices", "true"},
                                    {"wide_descale", "true"},
                                    {"negative_scale", "true"}}) {
    const std::string setting = fmt::format("{}={}", name, value);
    const CaseSource source =
        source_of("attention", {setting}, fmt::format(R"({{"supports": {{"{}": "any"}}}})", name));
    for_cases(source, 3, [&](const Case& c) {
      EXPECT_EQ(CaseCheck(c, source.contract).unsupported(), "");
      EXPECT_EQ(CaseCheck(c, usual).unsupported(), "the contract does not support " + setting);
    });
  }
}

TEST(Generator, ADefaultRunTakesEachLargeTensorFar) {
  const CaseSource source = source_of("attention");
  std::set<std::string> far;
  for_cases(source, 200, [&](const Case& c) {
    const Placement placement = Placement::parse(c.placement);
    for (const auto& [name, tensor] : shapes_of(c, CaseCheck(c, source.contract).info())) {
      if (placement.reach(name, tensor) > UINT32_MAX) far.insert(name);
    }
  });
  EXPECT_EQ(far, (std::set<std::string>{"q", "k", "v", "k_cache", "v_cache", "out"}));
}

TEST(Generator, ExtraCallsStayInsideTheContract) {
  for (const char* calls : {"calls=after_other", "calls=alone"}) {
    const CaseSource source =
        source_of("attention", {calls}, R"({"supports": {"custom_scale": false, "batch": 4}})");
    for_cases(source, 5, [&](const Case& c) {
      CaseCheck check(c, source.contract);
      Backend plain(faults::backend_name(faults::model_named("plain")));
      int made = 0;
      check.run([&](const Call& call) {
        ++made;
        Case called = case_of(call);
        called.placement = call.placement.to_json();
        EXPECT_EQ(CaseCheck(called, source.contract).unsupported(), "");
        return plain.execute(call);
      });
      EXPECT_FALSE(check.verdict().failed());
      EXPECT_EQ(made, 1);
    });
  }
}

TEST(Generator, ASavedCaseIsSkippedForPoisonThatTheContractRulesOut) {
  for (const char* poison : {"poison=nan", "poison=huge", "poison=stale"}) {
    const CaseSource source = source_of("attention", {poison, "padding=true"});
    for (const char* contract :
         {R"({"supports": {"poison": "stale"}})", R"({"supports": {"finite_unused": ["q"]}})"}) {
      for_cases(source, 3, [&](const Case& c) {
        EXPECT_EQ(CaseCheck(c, source.operation->contract(contract)).unsupported().empty(),
                  poison == std::string("poison=stale"));
      });
    }
  }
}

}  // namespace
}  // namespace attncheck::testing
