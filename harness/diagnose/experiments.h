// Experiments on the kernel: the same problem, called or laid out in another way.
#pragma once

#include "harness/diagnose/rerunner.h"
#include "harness/types/diagnosis.h"

namespace attncheck {

// A failure that goes with the order of calls, a far offset or a tensor's strides.
std::optional<Diagnosis> vary_placement(const JudgedCase& failed, const Rerunner& rerunner);

// Optional outputs that the kernel never writes, in this case or in others of the run.
std::optional<Diagnosis> omitted_outputs(const JudgedCase& failed,
                                         const std::function<Case(int64_t n)>& other_case,
                                         const Rerunner& rerunner);

struct Refilled {
  std::optional<JudgedCase> failed;     // with ordinary values in unused memory; nothing if it then passes
  std::optional<Diagnosis> dependence;  // on the memory whose contents make a difference
};

// Poison makes most errors NaN, which any hypothesis fits or none. So this comes before the hypotheses.
// `locate` also finds the tensor and the slot.
Refilled refill_unused(const JudgedCase& failed, const Rerunner& rerunner, bool locate);

// Where the inputs hold NaN that is no part of the case, in words, or nothing. It needs no kernel.
std::string unused_nans(const Case& c, const Rerunner& rerunner);

// "without sinks": the optional arguments without which the case passes.
Names needed_arguments(const JudgedCase& failed, const Rerunner& rerunner);

}  // namespace attncheck
