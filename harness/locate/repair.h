// Searches for one small change to a kernel's code with which its failing cases pass.
#pragma once

#include <optional>
#include <unordered_set>

#include "harness/locate/spectrum.h"

namespace attncheck {

struct Repair {
  SuspectLine suspect;
  bool is_doubtful = false;  // it may only lead around the bug, or it mends one case, or not all
};

// The changes at the sites in `first` are tried before the rest.
std::optional<Repair> find_repair(CoveredCases& cases, const Spectrum& spectrum,
                                  const std::unordered_set<uint64_t>& first, const KernelFn& kernel);

}  // namespace attncheck
