// The mean number of drafts that a kernel accepts in many trials, against the number that a rule would.
#pragma once

#include <string>
#include <vector>

#include "reference/speculative/emission_law.h"

namespace attncheck {

class AcceptLengths {
 public:
  // trials_by_length[n] trials accepted n drafts.
  AcceptLengths(std::vector<double> trials_by_length, const reference::Law& law);

  // A kernel whose mean is no less than the rule's is called shorter with a chance of `level` at most.
  bool is_shorter(double level) const;

  std::string describe() const;

 private:
  std::vector<double> trials_by_length_;
  double of_rule_ = 0;
  double rounding_ = 0;  // how far fp32 arithmetic can move the rule's mean
};

}  // namespace attncheck
