// The pairs and triples of levels that the cases so far have not had, and what it is worth to have them.
#pragma once

#include <vector>

#include "harness/generate/levels.h"

namespace attncheck {

class UnmetCombinations {
 public:
  explicit UnmetCombinations(const Levels& levels);

  void meet(const LevelSet& set);

  // A new pair is worth 1, less if it seems not to exist. Triples only break ties, until the pairs run out.
  double worth(const LevelSet& set) const;

  // Of the combinations that `level` has with the levels of other factors in `set`, whose members are given
  // too.
  double worth_with(size_t level, const LevelSet& set, const std::vector<size_t>& members) const;

  // A draw was asked for `level` together with these, and did not give them.
  void doubt(size_t level, const LevelSet& partners);

 private:
  double pairs_with(size_t level, const std::vector<size_t>& members) const;
  double triples_with(size_t level, const LevelSet& set, const std::vector<size_t>& members) const;

  size_t count_;
  std::vector<LevelSet> others_;    // for each level, those of the other factors
  std::vector<float> pairs_;        // [count, count]: the worth of each
  std::vector<float> trust_;        // for each level: how often a draw that was asked for it gave it, of late
  std::vector<LevelSet> partners_;  // for each level, those that it has met
  std::vector<LevelSet> thirds_;    // [count, count]: the levels that each pair has met
};

}  // namespace attncheck
