// Runs a model of a kernel, right or faulty, on the cases of a run.
#pragma once

#include "core/error.h"
#include "harness/run/find_failure.h"
#include "property_tests/support/support.h"

namespace attncheck::testing {

struct RunResult {
  int64_t passed = 0;
  std::string failure;  // the first, at which the run stopped
  FailureKind kind = FailureKind::none;
};

inline RunResult run_until_failure(const CaseSource& source, const KernelFn& kernel, int64_t count) {
  const SearchResult found = find_failure(source, kernel, count, Seconds(0));
  if (!found.failure) return {found.passed};
  const Verdict& verdict = found.failure->verdict;
  return {found.passed,
          fmt::format("case {}: {}: {}", found.cases - 1, found.failure->summary, verdict.detail),
          verdict.kind};
}

inline Verdict verdict_on(const Case& c, const Tensors& actual, const std::string& contract = "{}") {
  return CaseCheck(c, operation_named(c.op).contract(contract)).judge(actual);
}

// Whether the case, with one input replaced, is refused with this text.
inline ::testing::AssertionResult refuses(Case c, const std::string& name, const Tensor& input,
                                          const std::string& text) {
  c.inputs[name] = input;
  return rejects([&] { CaseCheck(c, operation_named(c.op).contract("")); }, text);
}

inline Tensor ints(const std::vector<int64_t>& values) { return Tensor::of(DType::i32, values); }

}  // namespace attncheck::testing
