// How many of the pairs and triples of levels that a run's cases could have had, its passing cases had.
#pragma once

#include <string>
#include <vector>

#include "harness/generate/levels.h"

namespace attncheck {

struct CaseSource;

// A shorter run is not counted: the search for what is possible would take longer than its cases.
inline constexpr int64_t kLeastCasesToCombine = 50;

struct CombinationCounts {
  int64_t pairs = 0;
  int64_t allowed_pairs = 0;
  int64_t triples = 0;
  int64_t allowed_triples = 0;
  Names missing;  // a few pairs, or triples if no pair is missing
};

// A case that lacks some of the levels that it was drawn with, as when one token is to be cut into calls.
struct Shortfall {
  LevelSet drawn;
  LevelSet lacking;
};

// What is possible. Levels are numbered through the factors, as in Levels.
struct Combinations {
  std::vector<Names> factors;      // the names of their levels
  std::vector<LevelSet> partners;  // for each level

  static Combinations of(const CaseSource& source, const Levels& levels);

  // A pair is allowed if a case had it, or if it is among `partners` and no case fell short of it. A triple
  // is if its three pairs are. Some such triples cannot exist, so their share comes out too low.
  CombinationCounts count(const std::vector<LevelSet>& passed, const std::vector<LevelSet>& others,
                          const std::vector<Shortfall>& shortfalls = {}) const;
};

// As reports hold a set: each hexadecimal digit stands for four levels, and its lowest bit for the first.
std::string to_hex(const LevelSet& set);
LevelSet levels_from_hex(std::string_view text);

}  // namespace attncheck
