// When outputs that are judged element by element, and the cases of a run, decide too little.
#include "harness/judge/element_verdict.h"
#include "property_tests/support/support.h"

namespace attncheck::testing {
namespace {

// The exact answer, in three rows of two, under a bound of 0.5 and a rounding that takes 0.01 to zero.
Verdict verdict_on_rows(const std::vector<double>& exact, const std::vector<int64_t>& request_rows = {}) {
  const Tensor expected = tensor(DType::f64, {3, 2}, exact);
  return judge_within("y", tensor(DType::f32, {3, 2}, exact), expected, Tensor::full(DType::f64, {3, 2}, 0.5),
                      {0, 0.01}, request_rows);
}

TEST(Undecided, OneRowIsNotHiddenByTheOthers) {
  EXPECT_EQ(verdict_on_rows({1, 1, 0.25, 1, 1, 1}).outcome, Outcome::pass);
  const Verdict weak = verdict_on_rows({1, 1, 0.125, -0.25, 1, 1});
  EXPECT_EQ(weak.outcome, Outcome::weak);
  EXPECT_TRUE(
      weak.detail.starts_with("zeros would pass for row 1 of y, whose largest element, y[1,1], is -0.25"))
      << weak.detail;
}

TEST(Undecided, ARequestIsDecidedByAnyOfItsRows) {
  const std::vector<double> small_middle_row{1, 1, 0.25, 0.25, 1, 1};
  EXPECT_EQ(verdict_on_rows(small_middle_row, {0, 0, 2, 3}).outcome, Outcome::pass);
  EXPECT_TRUE(verdict_on_rows(small_middle_row, {0, 1, 1, 2, 3})
                  .detail.starts_with("zeros would pass for request 2"));
}

TEST(Undecided, NoRowsAndAnAnswerThatRoundsToZerosAreDecided) {
  EXPECT_EQ(verdict_on_rows({1, 1, 0, 0, 0.005, -0.005}).outcome, Outcome::pass);
  const Tensor none = Tensor::zeros(DType::f64, {0, 2});
  EXPECT_EQ(judge_within("y", Tensor::zeros(DType::f32, {0, 2}), none, none, {}).outcome, Outcome::pass);
  EXPECT_EQ(judge_exact({{"y", none}}, {{"y", none}}).outcome, Outcome::pass);
}

TEST(Undecided, ADecidedOutputHidesNoWeakOneButAFailureOutranksIt) {
  const Verdict weak{Outcome::weak, FailureKind::none, "why"};
  for (const Verdict& verdict : {both(weak, {}), both({}, weak)}) {
    EXPECT_EQ(verdict.outcome, Outcome::weak);
    EXPECT_EQ(verdict.detail, "why");
  }
  EXPECT_TRUE(both(weak, Verdict::failure(FailureKind::wrong, "")).failed());
}

TEST(Undecided, OneOperationIsNotHiddenByTheOthers) {
  const auto operation_with = [](size_t passed, size_t weak, size_t empty) {
    OperationReport operation;
    operation.cases.resize(passed);
    operation.cases.insert(operation.cases.end(), weak, {.result = {.verdict = {Outcome::weak}}});
    operation.cases.insert(operation.cases.end(), empty, {.result = {.is_empty = true}});
    return operation;
  };
  RunReport report{.operations = {operation_with(100, 0, 0), operation_with(2, 2, 9)}};
  EXPECT_EQ(report.result(), RunResult::pass);
  report.operations.push_back(operation_with(1, 2, 9));
  EXPECT_EQ(report.result(), RunResult::undecided);
  report.operations[0].cases[0].result.verdict = Verdict::failure(FailureKind::wrong, "");
  EXPECT_EQ(report.result(), RunResult::fail);
}

TEST(Undecided, ACaseIsEmptyWithoutRowsSlotsOrQueries) {
  const auto is_empty = [](const std::string& op, const Names& settings) {
    const CaseSource source = source_of(op, settings);
    return CaseCheck(source.generate(0), source.contract).is_empty();
  };
  for (const char* op : {"hadamard", "write_kv_cache"}) {
    EXPECT_TRUE(is_empty(op, {"tokens=0"})) << op;
    EXPECT_FALSE(is_empty(op, {"tokens=1"})) << op;
  }
  EXPECT_TRUE(is_empty("attention", {"batch=0", "padding=true"}));
  EXPECT_TRUE(is_empty("attention", {"lq=0", "padding=true"}));
  EXPECT_FALSE(is_empty("attention", {"lq=1", "lk=0"}));
}

}  // namespace
}  // namespace attncheck::testing
