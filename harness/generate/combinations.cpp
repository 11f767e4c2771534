#include "harness/generate/combinations.h"

#include <algorithm>

#include "core/error.h"
#include "harness/generate/possible_pairs.h"

namespace attncheck {
namespace {

constexpr size_t kNamedMissing = 3;
constexpr std::string_view kDigits = "0123456789abcdef";

class Tally {
 public:
  explicit Tally(const Combinations& possible) : allowed_(possible.partners) {
    for (const Names& factor : possible.factors) {
      LevelSet own;
      size_t found = 0;
      for (const std::string& name : factor) {
        found += allowed_[names_.size()].any() ? 1 : 0;
        own.set(names_.size());
        names_.push_back(name);
      }
      others_.resize(names_.size(), ~own);
      if (found > 1) counted_ |= own;
    }
    for (size_t a = 0; a < names_.size(); ++a) allowed_[a] &= counted_[a] ? counted_ : LevelSet();
    thirds_.resize(names_.size() * names_.size());
  }

  // The search builds no case, so it takes a spec's word for its levels.
  void withdraw(const Shortfall& shortfall) {
    for (const size_t level : members_of(shortfall.drawn)) {
      if (level < allowed_.size())
        allowed_[level] &= ~(shortfall.lacking[level] ? shortfall.drawn : shortfall.lacking);
    }
  }

  void add(const LevelSet& levels, bool passed) {
    const LevelSet set = levels & counted_;
    const std::vector<size_t> members = members_of(set);
    for (const size_t a : members) {
      allowed_[a] |= set & others_[a];
      for (size_t b = 0; passed && b < members.size(); ++b) thirds_[a * names_.size() + members[b]] |= set;
    }
  }

  CombinationCounts counts() const {
    CombinationCounts counts;
    Missing pairs;
    Missing triples;
    const LevelSet all = ~LevelSet();
    for (size_t a = 0; a < names_.size(); ++a) {
      for (const size_t b : members_of(allowed_[a] & (all << (a + 1)))) {
        const LevelSet& met = thirds_[a * names_.size() + b];
        const LevelSet thirds = allowed_[a] & allowed_[b] & (all << (b + 1));
        ++counts.allowed_pairs;
        counts.pairs += met.any() ? 1 : 0;
        counts.allowed_triples += static_cast<int64_t>(thirds.count());
        counts.triples += static_cast<int64_t>((thirds & met).count());
        if (met.none()) name(pairs, {a, b});
        if ((thirds & ~met).any()) name(triples, {a, b, members_of(thirds & ~met)[0]});
      }
    }
    counts.missing = pairs.names.empty() ? triples.names : pairs.names;
    return counts;
  }

 private:
  struct Missing {
    Names names;
    LevelSet named;
  };

  // No level is named twice, so that the few that are shown say different things.
  void name(Missing& missing, const std::vector<size_t>& levels) const {
    if (missing.names.size() == kNamedMissing ||
        std::ranges::any_of(levels, [&](size_t level) { return missing.named[level]; }))
      return;
    Names words;
    for (const size_t level : levels) {
      missing.named.set(level);
      words.push_back(names_[level]);
    }
    missing.names.push_back(join(words, " & "));
  }

  Names names_;
  LevelSet counted_;              // the levels of the factors that can vary
  std::vector<LevelSet> others_;  // for each level, those of the other factors
  std::vector<LevelSet> allowed_;
  std::vector<LevelSet> thirds_;  // for each pair, the levels of the passing cases that had it
};

}  // namespace

Combinations Combinations::of(const CaseSource& source, const Levels& levels) {
  Combinations possible{std::vector<Names>(levels.factors().size()), possible_pairs(source, levels)};
  for (size_t level = 0; level < levels.size(); ++level)
    possible.factors[levels[level].factor].push_back(levels[level].name);
  return possible;
}

CombinationCounts Combinations::count(const std::vector<LevelSet>& passed,
                                      const std::vector<LevelSet>& others,
                                      const std::vector<Shortfall>& shortfalls) const {
  Tally tally(*this);
  for (const Shortfall& shortfall : shortfalls) tally.withdraw(shortfall);
  for (const LevelSet& levels : passed) tally.add(levels, true);
  for (const LevelSet& levels : others) tally.add(levels, false);
  return tally.counts();
}

std::string to_hex(const LevelSet& set) {
  std::string text;
  for (LevelSet left = set; left.any(); left >>= 4) text += kDigits[(left & LevelSet(15)).to_ulong()];
  return text;
}

LevelSet levels_from_hex(std::string_view text) {
  if (text.size() > kMostLevels / 4 || text.find_first_not_of(kDigits) != std::string_view::npos)
    reject("a set of levels must be at most {} hexadecimal digits", kMostLevels / 4);
  LevelSet set;
  for (size_t i = 0; i < text.size(); ++i) set |= LevelSet(kDigits.find(text[i])) << (4 * i);
  return set;
}

}  // namespace attncheck
