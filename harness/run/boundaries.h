// When a kernel fails: the sizes at which a shrunk failure comes and goes.
#pragma once

#include "harness/diagnose/passing_neighbours.h"
#include "harness/generate/case_source.h"
#include "harness/types/call.h"

namespace attncheck {

// "only with softcap, from lq 64 (tried up to 257)". It draws cases with the settings of `failing` but for
// one size. Empty if that finds no more than `passing` says, or if the time runs out.
std::string failure_boundaries(const CaseSource& source, const SettingValues& failing,
                               const std::vector<PassingChange>& passing, const KernelFn& kernel,
                               Seconds time);

}  // namespace attncheck
