// What for_cases makes of laws that are broken on purpose.
#include <gtest/gtest-spi.h>

#include <fstream>

#include "core/cache/pad_sequences.h"
#include "core/error.h"
#include "property_tests/support/support.h"

namespace attncheck::testing {
namespace {

class BrokenLaw : public ::testing::Test {
 protected:
  // The one failure that the law must cause.
  std::string report_of(const CaseSource& source, const IndexedLaw& law, Seconds shrink_time = Seconds(600)) {
    using Reporter = ::testing::ScopedFakeTestPartResultReporter;
    ::testing::TestPartResultArray results;
    {
      const Reporter intercept(Reporter::INTERCEPT_ALL_THREADS, &results);
      for_cases(source, 40, law, {shrink_time, out()});
    }
    EXPECT_EQ(results.size(), 1);
    return results.size() > 0 ? results.GetTestPartResult(0).message() : "";
  }

  std::string out() const { return folder_ / "failures"; }

  Case saved_case(const std::string& report) const {
    const size_t begin = report.find(out());
    if (begin == std::string::npos) throw std::runtime_error("no case was saved: " + report);
    return load_case(report.substr(begin, report.find('\n', begin) - begin));
  }

  static PadSequencesArgs padding_args(const Case& c) { return PadSequencesArgs::read(c.inputs, c.params); }
  static void never_holds(const Case& /*c*/, int64_t /*index*/) { ADD_FAILURE(); }

  static void sequences_are_short(const Case& c, int64_t /*index*/) {
    const PadSequencesArgs args = padding_args(c);
    for (int64_t b = 0; b < args.batch(); ++b) EXPECT_LT(args.length(b), 5);
  }

 private:
  ScratchFolder folder_;
};

void expect_in_report(const std::string& report, const Names& parts) {
  for (const std::string& part : parts)
    EXPECT_NE(report.find(part), std::string::npos) << part << "\n" << report;
}

std::string case_bytes(const Case& c) {
  const ScratchFolder folder;
  save_case(c, folder / "case");
  std::ifstream file(folder / "case", std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

TEST_F(BrokenLaw, ComesBackAsTheSmallestCaseWithItsSeed) {
  const CaseSource source = source_of("pad_sequences");
  int64_t broken = -1;
  const std::string report = report_of(source, [&](const Case& c, int64_t index) {
    broken = index;
    if (index >= 2) sequences_are_short(c, index);
  });
  expect_in_report(report, {fmt::format("Case {} of seed {} of pad_sequences", broken, seed()),
                            "1 request of length 5; max_len 5; width 1; bf16 (", "broken_law_test.cpp:",
                            "actual: 5 vs 5", fmt::format("ATTNCHECK_SEED={} ", seed()),
                            "--gtest_filter=BrokenLaw.ComesBackAsTheSmallestCaseWithItsSeed"});
  EXPECT_EQ(CaseCheck(saved_case(report), source.contract).summary(),
            "1 request of length 5; max_len 5; width 1; bf16");
}

TEST_F(BrokenLaw, ShrinksInsideItsPinsAndItsContract) {
  const CaseSource source = source_of("pad_sequences", {"batch=4", "dtype=f16", "calls=twice"},
                                      R"({"supports": {"width": {"min": 3}}})");
  const std::string report = report_of(source, [&](const Case& c, int64_t index) {
    if (padding_args(c).batch() != 4) throw std::logic_error("the law saw a case outside its pins");
    never_holds(c, index);
  });
  EXPECT_EQ(CaseCheck(saved_case(report), source.contract).summary(),
            "4 requests of length 0, 0, 0, 0; max_len 0; width 3; f16; calls twice");
}

// The poison shows only in the spec, and ragged keys would have no page size at all.
TEST_F(BrokenLaw, KeepsPinsThatTheTensorsNeedNotShow) {
  const CaseSource source = source_of("attention", {"page_size=4", "poison=huge", "long_context=false"});
  const Case smallest = saved_case(report_of(source, never_holds));
  EXPECT_TRUE(smallest.inputs.contains("k_cache"));
  EXPECT_EQ(Placement::parse(smallest.placement).poison, Poison::huge);
}

TEST_F(BrokenLaw, IsBrokenByAnException) {
  const std::string report = report_of(source_of("pad_sequences"), [](const Case& c, int64_t /*index*/) {
    if (padding_args(c).width() >= 3) reject("width {} is too wide", padding_args(c).width());
  });
  expect_in_report(report, {"The law threw: width 3 is too wide"});
}

TEST_F(BrokenLaw, DoesNotShrinkToAnotherFailure) {
  bool is_broken = false;
  const std::string report = report_of(source_of("pad_sequences"), [&](const Case& c, int64_t /*index*/) {
    const bool is_wide = padding_args(c).width() >= 3;
    ASSERT_FALSE(is_broken && !is_wide) << "another failure";
    is_broken = is_broken || is_wide;
    ASSERT_FALSE(is_wide) << "the first failure";
  });
  expect_in_report(report, {"the first failure"});
  EXPECT_EQ(padding_args(saved_case(report)).width(), 3);
}

TEST_F(BrokenLaw, IsSavedAsDrawnIfThereIsNoTimeToShrink) {
  const CaseSource source = source_of("pad_sequences", {"lq=3"});
  int runs = 0;
  const auto overwrites_its_case = [&](const Case& c, int64_t index) {
    ++runs;
    c.inputs.at("x").fill(7);
    never_holds(c, index);
  };
  const std::string report = report_of(source, overwrites_its_case, Seconds(0));
  EXPECT_EQ(runs, 1);
  expect_in_report(report, {"0 steps, until the time was up"});
  EXPECT_EQ(first_difference(saved_case(report).inputs.at("x"), source.generate(0).inputs.at("x")), -1);
}

// Over 100 cases, which is where RapidCheck's usual sizes start again.
TEST(LawThatHolds, SeesEachOfTheSourcesCasesOnceAndInOrder) {
  const CaseSource source = source_of("pad_sequences", {"width=1"});
  for (const int64_t count : {1, 2, 120}) {
    int64_t seen = 0;
    for_cases(source, count, [&](const Case& c, int64_t index) {
      EXPECT_EQ(index, seen++);
      EXPECT_TRUE(case_bytes(c) == case_bytes(source.generate(index)));
    });
    EXPECT_EQ(seen, cases(count));
  }
}

}  // namespace
}  // namespace attncheck::testing
