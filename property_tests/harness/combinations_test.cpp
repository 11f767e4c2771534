// A run's plan of features and size classes, and how its summary counts them.
#include "harness/generate/combinations.h"

#include <rapidcheck.h>

#include <fstream>
#include <thread>

#include "core/json.h"
#include "harness/check/case_check.h"
#include "harness/generate/case_drawer.h"
#include "harness/generate/planned_case.h"
#include "harness/ops/registry.h"
#include "property_tests/support/support.h"

namespace attncheck::testing {
namespace {

constexpr int64_t kDefaultRun = 200;

Names level_names(const Levels& levels, const LevelSet& set) {
  Names names;
  for (const size_t level : members_of(set)) names.push_back(levels[level].name);
  return names;
}

LevelSet levels_at(const CaseSource& source, const Levels& levels, int64_t index) {
  return levels.of(source.draw(index).value().origin->choices);
}

std::vector<LevelSet> levels_of_run(const CaseSource& source, const Levels& levels, int64_t count) {
  std::vector<LevelSet> run;
  for (int64_t index = 0; index < count; ++index) run.push_back(levels_at(source, levels, index));
  return run;
}

TEST(Levels, FollowFromTheRowsAndTheContract) {
  Setting lq = Setting::integer("lq", 0, 1000);
  lq.classes = {{1, 2, 64}, "group", {17}, 16};
  AllowedSettings allowed({Setting::flag("causal"), Setting::flag("sinks"), lq,
                           Setting::integer("group", 1, 64), Setting::integer("undeclared", 1, 9999),
                           Setting::choice("alibi", {"none", "head"}, "none")});
  allowed.restrict("sinks", false);
  allowed.restrict("group", Json{3, 8});
  const Levels levels(allowed);
  const SettingValues values{{"sinks", false},      {"lq", int64_t{1}},          {"lq", int64_t{64}},
                             {"group", int64_t{8}}, {"undeclared", int64_t{40}}, {"alibi", "head"}};
  EXPECT_EQ(level_names(levels, levels.of(values)),
            (Names{"causal=off", "lq=1", "lq=64+", "lq%16=0", "lq%16>0", "lq*group=1..16", "lq*group=17+",
                   "group=8", "undeclared=33..1024", "alibi=head"}));
}

TEST(Levels, ARequestWithNothingToComputeCountsOnlyForItsZero) {
  const Levels levels(AllowedSettings({Setting::integer("lq", 0, 99), Setting::integer("lk", 0, 99)}));
  const SettingValues values{{"lq", int64_t{64}}, {"lq", int64_t{1}}, {"lk", int64_t{0}}, {"lk", int64_t{5}}};
  EXPECT_EQ(level_names(levels, levels.of(values)), (Names{"lq=1", "lk=0", "lk=2..32"}));
}

TEST(Levels, FitTheirSetWithEverySettingAllowed) {
  for (const Operation& operation : operations()) {
    AllowedSettings allowed(operation.schema.settings);
    for (const Setting& setting : operation.schema.settings) allowed.restrict(setting.name, "any");
    EXPECT_LE(Levels(allowed).size(), kMostLevels - 32) << operation.name;  // with room for listed sizes
  }
}

// Otherwise the plan is made for cases other than those that run.
TEST(Plan, KnowsTheSizesThatItsCasesWillHave) {
  for (const Operation& operation : operations()) {
    const CaseSource source = source_of(operation.name);
    const Levels levels(source.allowed);
    LevelSet sizes;
    for (const Levels::Factor& factor : levels.factors()) sizes |= factor.is_size ? factor.levels : 0;
    for (const int64_t index : {0, 2, 4, 6, 8, 12}) {
      const AnySpec spec = source.draw(index).value();
      const LevelSet built = levels.of(CaseCheck(source.build(spec), source.contract).setting_values());
      EXPECT_EQ(level_names(levels, levels.of(spec.origin->choices) & sizes),
                level_names(levels, built & sizes))
          << operation.name << " " << index;
    }
  }
}

TEST(Plan, ADefaultRunMeetsNearlyEveryPairAndFarMoreThanChanceDoes) {
  for (const char* op : {"attention", "merge_states", "write_kv_cache", "verify_greedy"}) {
    const CaseSource source = source_of(op);
    const Levels levels(source.allowed);
    const Combinations possible = Combinations::of(source, levels);
    std::vector<LevelSet> unplanned;
    for (int64_t index = 0; index < kDefaultRun; ++index)
      unplanned.push_back(levels.of(source.draw_unplanned(index).value().origin->choices));
    const std::vector<LevelSet> planned = levels_of_run(source, levels, kDefaultRun);
    const CombinationCounts met = possible.count(planned, unplanned);
    const CombinationCounts by_chance = possible.count(unplanned, planned);
    EXPECT_GE(100 * met.pairs, 98 * met.allowed_pairs) << op;
    EXPECT_LE(2 * (met.allowed_pairs - met.pairs), met.allowed_pairs - by_chance.pairs) << op;
    EXPECT_GT(met.triples, by_chance.triples) << op;
  }
}

TEST(Plan, EachFeatureThatChangesTheWeightsComesAloneWithOneQueryAndWithMany) {
  const CaseSource source = source_of("attention");
  const Levels levels(source.allowed);
  const Names features{"causal",     "window_left=0..63", "window_left=64+", "window_right", "softcap<4",
                       "softcap>=4", "alibi=head",        "alibi=request",   "sinks",        "custom_mask"};
  std::map<std::string, Names> met;
  for (const LevelSet& set : levels_of_run(source, levels, kDefaultRun)) {
    const Names names = level_names(levels, set);
    Names on = features;
    std::erase_if(on, [&](const std::string& feature) { return !contains(names, feature); });
    if (on.size() == 1) met[on[0]].insert(met[on[0]].end(), names.begin(), names.end());
  }
  Names lacking = features;
  std::erase_if(lacking, [&](const std::string& feature) {
    const Names& names = met[feature];
    return contains(names, "lq=1") && (contains(names, "lq=64..128") || contains(names, "lq=129..255"));
  });
  EXPECT_LE(lacking.size(), 2U) << join(lacking);  // each has three or four cases, and one in 30 falls short
}

TEST(Plan, LeavesCasesAsPlainAsChanceDoes) {
  const CaseSource source = source_of("attention");
  const Levels levels(source.allowed);
  size_t planned = 0;
  size_t unplanned = 0;
  for (int64_t index = 0; index < kDefaultRun; ++index) {
    planned += (levels_at(source, levels, index) & levels.features_on()).count();
    unplanned +=
        (levels.of(source.draw_unplanned(index).value().origin->choices) & levels.features_on()).count();
  }
  EXPECT_LE(10 * planned, 11 * unplanned);
}

TEST(Plan, DoesNotDependOnWhatWasDrawnBeforeOrBeside) {
  const CaseSource source = source_of("write_kv_cache");
  const Levels levels(source.allowed);
  const std::vector<LevelSet> in_order = levels_of_run(source, levels, 60);
  std::vector<std::jthread> threads;
  for (uint64_t other = 1; other <= 6; ++other) {  // more than there are kept plans
    threads.emplace_back([&, other] {
      CaseSource beside = source;
      beside.seed += other;
      for (int64_t index = 59; index >= 0; index -= 20) {
        beside.draw(index);
        EXPECT_EQ(levels_at(source, levels, index), in_order[index]);
      }
    });
  }
  for (const int64_t late : {kPlannedCases, int64_t{1'000'000'000}})
    EXPECT_EQ(levels_at(source, levels, late), levels_at(source, levels, late));
}

TEST(Combinations, CountOnlyWhatCanExistAndWhatPassed) {
  const auto set = [](std::string_view hex) { return levels_from_hex(hex); };
  // The levels are a0 a1 b0 b1 c0 c1, and the search did not find a1 with b1.
  const Combinations possible{{{"a0", "a1"}, {"b0", "b1"}, {"c0", "c1"}},
                              {set("c3"), set("43"), set("33"), set("13"), set("f"), set("f")}};
  const LevelSet zeros = set("51");
  const LevelSet ones = set("a2");
  const CombinationCounts one = possible.count({zeros}, {});
  EXPECT_EQ(std::tuple(one.pairs, one.allowed_pairs, one.triples, one.allowed_triples),
            std::tuple(3, 11, 1, 6));
  EXPECT_EQ(one.missing, (Names{"a0 & b1", "a1 & b0"}));
  const CombinationCounts two = possible.count({zeros}, {ones});
  EXPECT_EQ(std::tuple(two.pairs, two.allowed_pairs, two.triples, two.allowed_triples),
            std::tuple(3, 12, 1, 8));
  EXPECT_EQ(to_hex(ones), "a2");
  EXPECT_TRUE(rejects([&] { set("5x"); }, "hexadecimal"));
}

TEST(Combinations, OfMergedShardsAreThoseOfOneRun) {
  const ScratchFolder folder;
  const auto run = [&](const std::string& shard, const std::string& file) {
    return attncheck({"run", "--backend", "emu-cuda", "--op", "kv_indices", "--cases", "60", "--shard", shard,
                      "--json", folder / file, "--out", folder / "failures"});
  };
  const auto combinations_in = [&](const std::string& file) {
    return Json::parse(std::ifstream(folder / file))["operations"][0].at("combinations");
  };
  const Ran whole = run("0/1", "whole.json");
  EXPECT_TRUE(whole.said(" pairs of features and size classes, and ") && whole.said("  not met "))
      << whole.output;
  run("0/2", "0.json");
  run("1/2", "1.json");
  const Ran merged =
      attncheck({"merge", folder / "0.json", folder / "1.json", "--json", folder / "merged.json"});
  ASSERT_EQ(merged.status, 0) << merged.output;
  EXPECT_EQ(combinations_in("merged.json"), combinations_in("whole.json"));
  EXPECT_LT(combinations_in("0.json")["pairs"]["covered"], combinations_in("whole.json")["pairs"]["covered"]);
}

}  // namespace
}  // namespace attncheck::testing
