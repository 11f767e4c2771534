// The figures that follow from a measurement, and their limits. docs/internals/kernels.md gives the rules.
#pragma once

#include <string>
#include <vector>

#include "bench/counts/counted_backend.h"
#include "bench/counts/subjects.h"

namespace attncheck::bench {

struct Figure {
  std::string name;
  std::string value;
  std::string miss;  // the limit and the call sites that count most, or empty if it holds
};

// Always the same figures, in the same order.
std::vector<Figure> figures_of(const Subject& subject, const Measurement& measured);

}  // namespace attncheck::bench
