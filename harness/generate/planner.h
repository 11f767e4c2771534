// Plans the first cases of a run in order, so that each has combinations which those before it lack.
// docs/internals/generators.md gives the method.
#pragma once

#include <optional>
#include <vector>

#include "harness/generate/case_drawer.h"
#include "harness/generate/unmet_combinations.h"

namespace attncheck {

class Planner {
 public:
  explicit Planner(CaseSource source);

  // Plans the cases up to this one. Nothing if no case fits the settings at that index.
  const std::optional<Redraw>& plan(int64_t index);

 private:
  struct Candidate {
    std::shared_ptr<const SpecOrigin> origin;
    LevelSet levels;
  };

  // A feature, in the cases that have it and no other.
  struct Alone {
    int64_t cases = 0;
    LevelSet met;
  };

  std::optional<Redraw> plan_next();
  std::optional<Candidate> candidate(CaseDrawer& drawer, const Redraw& redraw) const;
  Alone* leave_one_feature(Candidate& best, CaseDrawer& drawer, KeyedRandom random);
  void improve(Candidate& best, const Alone* alone, CaseDrawer& drawer, KeyedRandom random);
  std::optional<size_t> most_promising(const Candidate& best, const Alone* alone,
                                       const LevelSet& tried) const;
  double own_worth(size_t level, const Alone* alone) const;
  bool is_crowded(const LevelSet& set, const LevelSet& before, const Alone* alone) const;

  CaseSource source_;
  Levels levels_;
  UnmetCombinations unmet_;
  std::vector<Alone> alone_;    // by level
  std::vector<int64_t> drift_;  // by level: how many more cases have it than had it as they were drawn
  LevelSet lengths_;  // the levels of sizes that count tokens, by which kernels choose their path most
  size_t most_features_ = 0;
  std::vector<std::optional<Redraw>> planned_;
};

}  // namespace attncheck
