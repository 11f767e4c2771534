// A short form of `attncheck faults`: the whole catch rate, a few cases of each correct kernel, and the
// command.
#include <iterator>
#include <set>
#include <sstream>

#include "faults/search.h"
#include "property_tests/support/support.h"

namespace attncheck::testing {
namespace {

using faults::Model;

TEST(Faults, AreCaughtAtTheStatedRateAndOnlyForTheirFault) {
  // These need hundreds of cases, and long ones. Only a long run looks for them; a short one counts them as
  // late.
  const Names costly = cases(1) > 1 ? Names{} : Names{"out-offset-in-whole-tiles", "splits-by-batch"};
  Names late = costly;
  for (const Model& model : faults::planted_faults()) {
    if (contains(costly, model.name)) continue;
    const CaseSource source = faults::source_of(model, seed());
    const SearchResult search = find_failure(source, Backend(faults::backend_name(model)).kernel_fn(),
                                             faults::kMostCases, Seconds(0));
    if (search.cases > faults::kRunCases) late.push_back(model.name);
    ASSERT_TRUE(search.failure) << model.name;
    Backend without_fault(faults::backend_name(model, faults::Variant::without_fault));
    const Verdict control =
        CaseCheck(search.failure->smallest, source.contract).run(without_fault.kernel_fn());
    EXPECT_TRUE(control.outcome == Outcome::pass || control.outcome == Outcome::weak)
        << model.name << ": " << control.detail;
  }
  EXPECT_LE(100 * late.size(), (100 - faults::kLeastPercent) * faults::planted_faults().size()) << join(late);
}

TEST(Faults, CorrectKernelsPass) {
  for (const Model& model : faults::correct_kernels()) {
    const SearchResult search =
        find_failure(faults::source_of(model, faults::own_seed(model, seed())),
                     Backend(faults::backend_name(model)).kernel_fn(), cases(6), Seconds(0));
    ASSERT_FALSE(search.failure) << model.name << ": " << search.failure->summary << ": "
                                 << search.failure->verdict.detail;
    EXPECT_GE(search.passed, cases(3)) << model.name;
  }
}

TEST(Faults, NamesAreDistinctAndThereAreAsManyCorrectKernels) {
  std::set<std::string> names;
  for (const auto* models : {&faults::planted_faults(), &faults::correct_kernels()}) {
    for (const Model& model : *models) EXPECT_TRUE(names.insert(model.name).second) << model.name;
  }
  EXPECT_GE(faults::correct_kernels().size(), faults::planted_faults().size());
}

// The first failure of a planted fault, shrunk and diagnosed.
SearchResult diagnosed(const std::string& name, uint64_t first_seed) {
  const Model& model = faults::model_named(name);
  return find_failure(faults::source_of(model, first_seed), Backend(faults::backend_name(model)).kernel_fn(),
                      faults::kRunCases, Seconds(60));
}

TEST(Faults, ADraftOfMinusOneIsNotCalledUnusedMemory) {
  for (uint64_t n = 0; n < 6; ++n) {
    const SearchResult search = diagnosed("bonus-after-cut", seed() + n);
    ASSERT_TRUE(search.failure);
    EXPECT_EQ(search.failure->diagnosis.likely.find("draft_tokens"), std::string::npos)
        << search.failure->diagnosis.likely;
  }
}

TEST(Faults, ANanInFp8IsNotTakenForAnUnwrittenOutput) {
  const SearchResult search = diagnosed("fp8-out-unsaturated", seed());
  ASSERT_TRUE(search.failure);
  EXPECT_EQ(search.failure->smallest_verdict.kind, FailureKind::not_finite);
  EXPECT_NE(search.failure->diagnosis.cause, "unwritten");
}

// The words of the row that begins with `name`.
Names row_of(const Ran& ran, const std::string& name) {
  const size_t first = ran.output.find("\n" + name + " ");
  if (first == std::string::npos) return {};
  std::istringstream row(ran.output.substr(first, ran.output.find('\n', first + 1) - first));
  return {std::istream_iterator<std::string>(row), {}};
}

TEST(FaultsCommand, PrintsWhatEachRuleCatchesAndTheDiagnosis) {
  const Ran ran = attncheck({"faults", "--only", "page-offset-wraps", "--cases", "10"});
  const Names row = row_of(ran, "page-offset-wraps");
  ASSERT_EQ(row.size(), 7) << ran.output;
  EXPECT_EQ(Names(row.begin() + 4, row.end()), (Names{"offset-wrap", "missed", "missed"}));
  const Ran plain = attncheck({"faults", "--only", "radius-as-count"});
  EXPECT_EQ(plain.status, 0);
  EXPECT_EQ(row_of(plain, "all"), (Names{"all", "1", "1", "1", "1", "0", "1", "1", "of", "1", "1"}))
      << plain.output;
}

TEST(FaultsCommand, FailsIfAFaultIsMissed) {
  const Ran ran = attncheck({"faults", "--only", "page-offset-wraps", "--cases", "1"});
  EXPECT_EQ(ran.status, 1);
  EXPECT_TRUE(ran.said("MISSED") && ran.said("FAIL")) << ran.output;
}

TEST(FaultsCommand, RunsCorrectKernelsAndRefusesAFilterThatFitsNone) {
  const Ran ran = attncheck({"faults", "--correct", "--only", "merge-base-2", "--cases", "5"});
  EXPECT_EQ(ran.status, 0);
  EXPECT_TRUE(ran.said("5 cases: 5 passed")) << ran.output;
  const Ran refused = attncheck({"faults", "--only", "merge-base-2"});
  EXPECT_EQ(refused.status, 2);
  EXPECT_TRUE(refused.said("--only is 'merge-base-2'")) << refused.output;
}

}  // namespace
}  // namespace attncheck::testing
