// The worst parts of an output whose elements a model gives one by one.
#pragma once

#include "harness/diagnose/hypothesis_tester.h"
#include "harness/diagnose/reproduction.h"

namespace attncheck {

class OutputSample {
 public:
  // A row runs along the last axis. Rows are counted flat.
  using Model = std::function<double(int64_t row, int64_t column)>;

  // Of the output that failed. The sample is empty unless that holds real numbers of 16 bits or more.
  explicit OutputSample(const HypothesisTester& tester);

  double exact(int64_t row, int64_t column) const { return exact_.real(row, column); }

  // In bits, that the kernel computes as `model` does, and not as the reference. 0 unless that explains most
  // of the error.
  double evidence(const Model& model) const;

 private:
  struct Part {
    int64_t row;
    std::vector<int64_t> columns;
  };

  ModelledRows modelled(const Model& model) const;

  Tensor exact_;
  std::vector<Part> parts_;
  std::vector<ObservedRow> observed_;
};

}  // namespace attncheck
