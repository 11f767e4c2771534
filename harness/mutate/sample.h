// Chooses mutants among all those of the kernels that a run launched.
#pragma once

#include <vector>

#include "harness/mutate/mutant.h"

namespace attncheck {

// Each once, however many instances have it.
std::vector<Mutant> all_mutants(const std::vector<KernelCoverage>& launched, SiteCache& cache);

// In turn: one of each kind, and within a kind, one of each line. Otherwise constants in unrolled loops would
// be nearly all of a sample.
std::vector<Mutant> sample_of(std::vector<Mutant> mutants, int64_t count, uint64_t seed);

}  // namespace attncheck
