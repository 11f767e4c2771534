#include "harness/generate/unmet_combinations.h"

namespace attncheck {
namespace {

// One change makes about 40 pairs and 800 triples in attention, of which up to a few hundred are new.
constexpr double kTriple = 1.0 / 512;

// Nothing says which combinations cannot exist. So each failure to draw one makes it worth less.
constexpr float kDoubt = 0.75;

}  // namespace

UnmetCombinations::UnmetCombinations(const Levels& levels)
    : count_(levels.size()),
      pairs_(count_ * count_),
      trust_(count_, 1),
      partners_(count_),
      thirds_(count_ * count_) {
  for (size_t a = 0; a < count_; ++a) {
    others_.push_back(~levels.factor_of(a).levels);
    for (size_t b = 0; b < count_; ++b) pairs_[a * count_ + b] = others_[a][b] ? 1 : 0;
  }
}

void UnmetCombinations::meet(const LevelSet& set) {
  const std::vector<size_t> members = members_of(set);
  for (const size_t a : members) {
    partners_[a] |= set & others_[a];
    trust_[a] += (1 - trust_[a]) * (1 - kDoubt);
    for (const size_t b : members) {
      pairs_[a * count_ + b] = 0;
      thirds_[a * count_ + b] |= set;
    }
  }
}

double UnmetCombinations::pairs_with(size_t level, const std::vector<size_t>& members) const {
  double sum = 0;
  for (const size_t other : members) sum += pairs_[level * count_ + other];
  return sum;
}

// Only those whose pairs are known to exist.
double UnmetCombinations::triples_with(size_t level, const LevelSet& set,
                                       const std::vector<size_t>& members) const {
  const LevelSet known = set & partners_[level];
  size_t twice = 0;
  for (const size_t other : members) {
    if (known[other]) twice += (known & partners_[other] & ~thirds_[level * count_ + other]).count();
  }
  return static_cast<double>(twice) / 2;
}

double UnmetCombinations::worth_with(size_t level, const LevelSet& set,
                                     const std::vector<size_t>& members) const {
  const double trust = set[level] ? 1 : trust_[level];
  return pairs_with(level, members) + trust * kTriple * triples_with(level, set, members);
}

double UnmetCombinations::worth(const LevelSet& set) const {
  const std::vector<size_t> members = members_of(set);
  double sum = 0;
  for (const size_t level : members)
    sum += pairs_with(level, members) / 2 + kTriple * triples_with(level, set, members) / 3;
  return sum;
}

void UnmetCombinations::doubt(size_t level, const LevelSet& partners) {
  trust_[level] *= kDoubt;
  for (const size_t other : members_of(partners))
    pairs_[other * count_ + level] = pairs_[level * count_ + other] *= kDoubt;
}

}  // namespace attncheck
