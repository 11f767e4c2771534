// Adds what each emulated call reached to a run's coverage, and says whether any of it was new.
#pragma once

#include <map>
#include <vector>

#include "core/kernel_code.h"
#include "harness/run/source_coverage.h"

namespace attncheck {

// What was reached for the first time, from the least to the most.
enum class Novelty : uint8_t {
  none,
  compiled,  // an instance of a kernel, or a direction in one compiled copy of a branch
  source,    // a line, or a direction of a branch in any copy
};

class CoverageTally {
 public:
  // `total` must be the same at every call, since the tally keeps pointers into it.
  Novelty add(const KernelCoverage& call, SourceCoverage& total);

 private:
  struct Instance {
    struct BranchEntry {
      BranchKind kind = BranchKind::jump;
      Directions* directions = nullptr;
    };

    std::vector<uint8_t> reached;             // so far, for each statement
    std::vector<LineState*> lines;            // for each place. Null if it is not in the kernel's own source
    std::map<int32_t, BranchEntry> branches;  // by statement
  };

  static Instance add_instance(const KernelListing& listing, SourceCoverage& total);
  static bool reach(const KernelListing& listing, const Instance& instance, int32_t statement);

  std::map<uint64_t, Instance> instances_;
};

}  // namespace attncheck
