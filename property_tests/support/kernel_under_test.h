// What the properties are checked on: the backend named on the command line, or the reference.
#pragma once

#include "property_tests/support/support.h"

namespace attncheck::testing {

// "reference", or a backend's name.
const std::string& subject();

class KernelUnderTest {
 public:
  explicit KernelUnderTest(std::string op, const std::string& options = "");

  bool is_reference() const { return !backend_; }
  CaseSource source(const Names& settings = {}) const;

  // The outputs for the real rows, with the case laid out compactly. A backend's must also pass the verdict.
  Tensors outputs(Case c);

  // The same bits from a backend; the same numbers from the reference.
  ::testing::AssertionResult same(const Tensors& a, const Tensors& b) const;

 private:
  std::string op_;
  std::optional<Backend> backend_;
  std::string contract_ = "{}";
};

// Runs the command line's loop on the subject, with shrinking and reproducers.
RunReport run_subject(const std::string& op, int64_t count, const std::string& options = "");

}  // namespace attncheck::testing
