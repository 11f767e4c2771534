// Runs models of faulty kernels through a default run.
#pragma once

#include "property_tests/support/support.h"

namespace attncheck::testing {

// The first failure in a default run, shrunk if there is time for that; or else a pass. `is_affected` spares
// the cases that a fault leaves alone.
inline CaseResult first_failure(const CaseSource& source, const KernelFn& kernel,
                                Seconds shrink_time = Seconds(20),
                                const std::function<bool(const Case&)>& is_affected = nullptr) {
  for (int64_t index = 0; index < RunOptions().cases; ++index) {
    if (is_affected && !is_affected(source.generate(index))) continue;
    Trial trial(source, index, [&] { return shrink_time; });
    if (trial.run(kernel).verdict.failed()) return trial.result();
  }
  return {};
}

// The reference, on a call that `misread` has altered.
inline KernelFn misreading(const std::function<void(Case&)>& misread) {
  return [misread](Case call) {
    for (auto& input : call.inputs) input.second = input.second.clone();
    misread(call);
    return CallResult{{}, operation_named(call.op).reference(call)};
  };
}

}  // namespace attncheck::testing
