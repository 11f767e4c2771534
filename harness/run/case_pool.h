// The cases that reached new code, from which a timed run makes variations.
#pragma once

#include <vector>

#include "harness/run/coverage_tally.h"
#include "harness/types/operation.h"

namespace attncheck {

class CasePool {
 public:
  struct Parent {
    int64_t index = 0;
    AnySpec spec;
  };

  void offer(Parent parent, Novelty novelty);  // keeps it unless it reached nothing new
  bool empty() const { return kept_.empty(); }

  // The case that has been varied least for what it reached. Of several, the newest.
  Parent take_turn();

 private:
  struct Kept {
    Parent parent;
    int64_t turn_cost = 0;
    int64_t spent = 0;  // once its next turn is paid for
  };

  std::vector<Kept> kept_;  // the newest first
};

}  // namespace attncheck
