// attncheck-properties SUBJECT [GoogleTest's options]. Exits with 77 if the subject's device is not here.
#include "property_tests/support/kernel_under_test.h"

#include "core/error.h"
#include "harness/report/text.h"

namespace attncheck::testing {
namespace {

std::string subject_name;

std::string with_options(const std::string& options) {
  return options.empty() ? subject() : subject() + ":" + options;
}

}  // namespace

const std::string& subject() { return subject_name; }

KernelUnderTest::KernelUnderTest(std::string op, const std::string& options) : op_(std::move(op)) {
  if (subject() == "reference") return;
  backend_.emplace(with_options(options));
  contract_ = backend_->contract(op_).value_or("the backend lacks this operation");
}

CaseSource KernelUnderTest::source(const Names& settings) const {
  CaseSource source = source_of(op_, settings, contract_);
  if (source.allowed.has("non_finite")) source.allowed.pin("non_finite=false");  // no law holds of NaN
  if (op_ != "attention") return source;
  // The laws rebuild caches and masks, and so take these forms only by name. They have laws of their own.
  for (const std::string form :
       {"kv_format", "cache_layout", "fp8_out", "chosen", "chunk", "spans", "bias", "head_mask"}) {
    if (!source.allowed.is_pinned(form)) source.allowed.pin(form + "=false");
  }
  return source;
}

Tensors KernelUnderTest::outputs(Case c) {
  c.placement.clear();
  const Operation& operation = operation_named(op_);
  const Contract contract = operation.contract(contract_);
  CaseCheck check(c, contract);
  if (!backend_) return operation.defined_outputs(c, contract, operation.reference(c));
  const Verdict& verdict = check.run(backend_->kernel_fn());
  // The types differ so that a kernel's failure does not shrink to a case that the kernel does not take.
  if (verdict.outcome == Outcome::skip) throw std::invalid_argument(check.summary() + ": " + verdict.detail);
  if (verdict.failed()) throw std::runtime_error(check.summary() + ": " + verdict.detail);
  return operation.defined_outputs(c, contract, check.record().actual);
}

::testing::AssertionResult KernelUnderTest::same(const Tensors& a, const Tensors& b) const {
  if (!backend_) return close(a, b);
  for (const auto& [name, tensor] : a) {
    if (tensor.shape != b.at(name).shape) return ::testing::AssertionFailure() << name << " differs in shape";
    const int64_t index = first_difference(tensor, b.at(name));
    if (index >= 0)
      return ::testing::AssertionFailure() << name << to_string(unravel(index, tensor.shape)) << " differs";
  }
  return ::testing::AssertionSuccess();
}

RunReport run_subject(const std::string& op, int64_t count, const std::string& options) {
  RunOptions run;
  run.ops = {op};
  run.seed = seed();
  run.cases = cases(count);
  run.size = Size::quick;
  run.backend = with_options(options);
  RunObserver silent;
  RunReport report = run_backend(run, silent);
  for (const CaseRecord& record : report.operations.at(0).cases) {
    EXPECT_FALSE(record.result.verdict.failed()) << failure_text(report, op, record);
  }
  return report;
}

}  // namespace attncheck::testing

// NOLINTNEXTLINE(bugprone-exception-escape): any other failure should abort the test
int main(int argc, char** argv) {
  ::testing::InitGoogleTest(&argc, argv);
  if (argc != 2) {
    fmt::print(stderr, "usage: attncheck-properties reference|BACKEND\n");
    return 2;
  }
  attncheck::testing::subject_name = argv[1];
  try {
    if (attncheck::testing::subject() != "reference")
      fmt::print("{}\n", attncheck::Backend(argv[1]).description());
  } catch (const attncheck::MissingDevice& missing) {
    fmt::print("{}: {}\n", attncheck::device_is_required() ? "FAILED" : "SKIPPED", missing.what());
    return attncheck::device_is_required() ? 1 : 77;
  }
  return RUN_ALL_TESTS();
}
