// Runs models of faulty kernels through a default run.
#pragma once

#include "harness/run/find_failure.h"
#include "property_tests/support/support.h"

namespace attncheck::testing {

// The first failure in a default run, shrunk if there is time for that; or else a pass.
inline CaseResult first_failure(const CaseSource& source, const KernelFn& kernel,
                                Seconds shrink_time = Seconds(20)) {
  return find_failure(source, kernel, RunOptions().cases, shrink_time).failure.value_or(CaseResult{});
}

// The reference, on a call that `misread` has altered.
inline KernelFn misreading(const std::function<void(Call&)>& misread) {
  return [misread](Call call) {
    for (auto& input : call.inputs) input.second = input.second.clone();
    misread(call);
    return CallResult{{}, reference_for(call)};
  };
}

}  // namespace attncheck::testing
