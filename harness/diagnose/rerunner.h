// What a diagnosis works with: failed cases, the kernel if it is at hand, and a time limit.
#pragma once

#include <chrono>
#include <functional>
#include <optional>

#include "harness/check/case_check.h"

namespace attncheck {

// A case as a CaseCheck records it, with the kernel's outputs, and the verdict on them.
struct JudgedCase {
  Case c;
  Verdict verdict;
  Placement placement;  // the case's, parsed
};

inline JudgedCase judged_case(const CaseCheck& check) {
  return {check.record(), check.verdict(), check.placement()};
}

class Rerunner {
 public:
  // Without a kernel, there are only outputs to look at.
  Rerunner(Contract contract, KernelFn kernel, Seconds time);

  const Operation& operation() const { return *contract_.operation; }
  const Contract& contract() const { return contract_; }
  bool has_kernel() const { return kernel_ != nullptr; }
  bool is_out_of_time() const { return std::chrono::steady_clock::now() >= deadline_; }

  // Nothing if there is no kernel or time, or if the case is bad input, skipped or outside the contract.
  std::optional<JudgedCase> run(Case c) const;
  bool passes(const Case& c) const;  // twice, and not as a weak case
  bool fails(const Case& c) const;

  // The outputs of one call, not judged. Nothing where run() gives nothing, or if the call fails.
  std::optional<Tensors> outputs_of(Case c) const;

  // In the kind of failure, and in the bits of what is specified.
  bool same_outcome(const JudgedCase& a, const JudgedCase& b) const;

 private:
  Contract contract_;
  KernelFn kernel_;
  std::chrono::time_point<std::chrono::steady_clock, Seconds> deadline_;
};

using PlacementChange = std::function<void(Placement&)>;

// The case, with its placement changed.
Case with_placement(const JudgedCase& judged, const PlacementChange& change);

// A copy in which element i, counted flat, is change(its value, i).
Tensor mapped(const Tensor& tensor, const std::function<double(double, int64_t)>& change);

// A copy whose slice i along the axis is the source's slice from(i), or the nearest that there is.
Tensor gathered(const Tensor& source, int axis, const std::function<int64_t(int64_t)>& from);

}  // namespace attncheck
