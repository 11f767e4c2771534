// A kernel with one change, in every compiled instance that has the instruction.
#pragma once

#include <memory>
#include <vector>

#include "harness/mutate/changes.h"
#include "harness/mutate/sites.h"
#include "harness/types/call.h"

namespace attncheck {

struct Mutant {
  uint64_t target = 0;  // a site, or an expression
  Change change;        // as it is in the instance below

  // Where it was first seen.
  const Sites* sites = nullptr;
  int32_t statement = 0;

  uint32_t id() const;
  std::string line() const;  // with its call chain
  std::vector<CodeEdit> edits_of(const Sites& instance) const;

  // Whether a thread came to the instruction, even if its guard was false.
  bool is_reached(const std::vector<KernelCoverage>& coverage, SiteCache& cache) const;
};

// The kernel with the changes of all these mutants. Its calls are trials, with a budget of `steps` unless
// that is 0, and its listings show the changes. Trials of it may make further edits. `expected` are the
// instances that it will probably launch: after any other, the call is made again. One thread may call it.
KernelFn mutated(KernelFn kernel, std::vector<Mutant> mutants, SiteCache& cache,
                 const std::vector<KernelCoverage>& expected, int64_t steps);

// Adds the counts, the coverage and any fault of each call to `total`.
KernelFn recording_work(KernelFn kernel, EmulatedWork& total);
int64_t steps_of(const EmulatedWork& work);
std::string line_of_fault(const EmulatedWork& work);  // empty if there was none

}  // namespace attncheck
