// Experiments on the kernel: the same problem, called or laid out in another way.
#pragma once

#include "harness/diagnosis/diagnosis.h"
#include "harness/diagnosis/lab.h"

namespace attncheck {

// A failure that goes with the order of calls, a far offset or a tensor's strides.
std::optional<Diagnosis> vary_placement(const Witness& failed, const Lab& lab);

struct Refilled {
  std::optional<Witness> failed;        // with ordinary values in unused memory; nothing if it then passes
  std::optional<Diagnosis> dependence;  // on the memory whose contents make a difference
};

// Poison makes most errors NaN, which any hypothesis fits or none. So this comes before the hypotheses.
// `locate` also finds the tensor and the slot.
Refilled refill_unused(const Witness& failed, const Lab& lab, bool locate);

// Where the inputs hold NaN that is no part of the case, in words, or nothing. It needs no kernel.
std::string unused_nans(const Case& c, const Lab& lab);

// "without sinks": the optional arguments without which the case passes.
Names needed_arguments(const Witness& failed, const Lab& lab);

}  // namespace attncheck
