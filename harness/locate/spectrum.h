// How many failing and passing cases reach each line of a kernel, and each direction of its guards.
#pragma once

#include <unordered_map>
#include <vector>

#include "harness/locate/covered_cases.h"
#include "harness/types/diagnosis.h"

namespace attncheck {

class Spectrum {
 public:
  struct Counts {
    int64_t failing = 0, passing = 0;
  };

  explicit Spectrum(CoveredCases& cases);

  Counts of_line(const Sites& sites, int32_t statement) const;

  // What every failing case does and no passing one, in the order of the code.
  std::vector<SuspectLine> lines_of_failures() const;

 private:
  void add(const CoveredCase& covered, int64_t Counts::* count);
  Counts at(uint64_t key) const;

  CoveredCases& cases_;
  std::unordered_map<uint64_t, Counts> counts_;
};

}  // namespace attncheck
