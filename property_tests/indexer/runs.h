// Runs a model of a kernel, right or faulty, on the cases of a run.
#pragma once

#include "core/error.h"
#include "property_tests/support/support.h"

namespace attncheck::testing {

struct RunResult {
  int64_t passed = 0;
  std::string failure;  // the first, at which the run stopped
  FailureKind kind = FailureKind::none;
};

inline RunResult run_until_failure(const CaseSource& source, const KernelFn& kernel, int64_t count) {
  RunResult result;
  for (int64_t index = 0; index < count && result.failure.empty(); ++index) {
    CaseCheck check(source.generate(index), source.contract);
    const Verdict& verdict = check.run(kernel);
    result.passed += verdict.outcome == Outcome::pass ? 1 : 0;
    result.kind = verdict.kind;
    if (verdict.failed())
      result.failure = fmt::format("case {}: {}: {}", index, check.summary(), verdict.detail);
  }
  return result;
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
