// The mean number of drafts that a kernel accepts in many trials, against the number that a rule would.
#pragma once

#include <string>
#include <vector>

#include "reference/speculative/emission_law.h"

namespace attncheck {

// What a rule accepts on average.
struct MeanLength {
  double mean = 0;
  double rounding = 0;  // how far fp32 arithmetic can move it
};

MeanLength mean_length(const reference::Law& law, int64_t steps);

// Of request 0 under the block rule, with drafts that are drawn from q.
MeanLength mean_block_length(const VerifyChainArgs& args);

class AcceptLengths {
 public:
  // trials_by_length[n] trials accepted n drafts.
  AcceptLengths(std::vector<double> trials_by_length, MeanLength of_rule)
      : trials_by_length_(std::move(trials_by_length)), of_rule_(of_rule) {}

  // A kernel whose mean is no less than the rule's is called shorter with a chance of `level` at most.
  bool is_shorter(double level) const;

  std::string describe() const;

 private:
  std::vector<double> trials_by_length_;
  MeanLength of_rule_;
};

}  // namespace attncheck
