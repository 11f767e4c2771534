// The errors of a q that the kernel computed but did not write out, sorted by how they add up in a logit.
// docs/internals/bounds/indexer.md derives them.
#pragma once

#include <span>
#include <vector>

#include "core/indexer/index_project.h"

namespace attncheck::reference {

// The tensors are float64 and compact.
struct QueryNoise {
  Tensor variance;  // [T,H,d]: of roundings, which have no mean and are independent
  Tensor bias;      // [T,H]: the Euclidean norm of a head's other errors, whose direction is unknown
  Tensor turn;      // [T,r/2]: every head's rotary pair i is multiplied by one 1 + z, with |z| at most this
  Rope rope;
  bool hadamard = false;

  static QueryNoise zeros(const IndexProjectArgs& args);

  // Adds a token's last rounding, of `values` [H*d] by at most `radii` [H*d]. Numbers that are alike in
  // several heads share all their errors, so this must come after the others.
  void add_last_rounding(int64_t token, std::span<const double> values, std::span<const double> radii) const;
};

// For each number, how many of `values` may round as it does, itself included. That is about 1 unless more
// significands agree than chance explains. Zeros do not count.
std::vector<double> copies_of(std::span<const double> values);

}  // namespace attncheck::reference
