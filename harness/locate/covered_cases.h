// The cases that a search for a bug's line works with, and what each reached.
#pragma once

#include <chrono>
#include <vector>

#include "harness/check/case_check.h"
#include "harness/mutate/sites.h"

namespace attncheck {

struct CoveredCase {
  CaseCheck check;
  EmulatedWork work;  // of all its calls
};

struct CoveredCases {
  std::vector<CoveredCase> failing;  // the smallest first
  std::vector<CoveredCase> passing;
  SiteCache sites;
  std::chrono::time_point<std::chrono::steady_clock, Seconds> deadline;

  bool are_enough() const { return failing.size() + passing.size() >= 4; }  // to tell a repair from chance
  bool is_out_of_time() const { return std::chrono::steady_clock::now() >= deadline; }
};

}  // namespace attncheck
