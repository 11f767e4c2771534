// Which files and which statements of a compiled kernel count as its author's source and branches.
#pragma once

#include <string_view>
#include <vector>

#include "core/kernel_code.h"
#include "harness/run/source_coverage.h"

namespace attncheck {

// False for the headers of CUDA, of CCCL and of the host's compiler, for Triton's library, and for no file at
// all.
bool is_own_source(std::string_view path);

struct StatementBranch {
  int32_t statement = 0;
  Branch branch;  // in the statement's own file
};

// In the order of the statements. Those that the compiler is known to add by itself are left out.
std::vector<StatementBranch> branches_of(const KernelListing& listing);

// From the statement's flags in a KernelCoverage.
Directions directions_of(BranchKind kind, uint8_t reached);

}  // namespace attncheck
