// What a diagnosis works with: failed cases, the kernel if it is at hand, and a time limit.
#pragma once

#include <chrono>
#include <functional>
#include <optional>

#include "harness/check/case_check.h"

namespace attncheck {

// A case as an CaseCheck records it, with its contract and the kernel's outputs, and the verdict on them.
struct JudgedCase {
  Case c;
  Verdict verdict;
};

// Takes an examination through its calls.
using Examiner = std::function<void(CaseCheck&)>;

class Rerunner {
 public:
  // Without an examiner, there are only outputs to look at.
  Rerunner(const Case& c, Examiner examine, Seconds time);

  const Operation& operation() const { return *operation_; }
  const Contract& contract() const { return contract_; }
  bool has_kernel() const { return examine_ != nullptr; }
  bool is_out_of_time() const { return std::chrono::steady_clock::now() >= deadline_; }

  // Nothing if there is no kernel or time, or if the case is bad input, skipped or outside the contract.
  std::optional<JudgedCase> run(Case c) const;
  bool passes(const Case& c) const;  // twice, and not as a weak case
  bool fails(const Case& c) const;

  // In the kind of failure, and in the bits of what is specified.
  bool same_outcome(const JudgedCase& a, const JudgedCase& b) const;

 private:
  const Operation* operation_;
  Contract contract_;
  Examiner examine_;
  std::chrono::time_point<std::chrono::steady_clock, Seconds> deadline_;
};

Case with_placement(Case c, const std::function<void(Placement&)>& change);

// A copy in which element i, counted flat, is change(its value, i).
Tensor mapped(const Tensor& tensor, const std::function<double(double, int64_t)>& change);

}  // namespace attncheck
