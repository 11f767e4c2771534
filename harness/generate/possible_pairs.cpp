#include "harness/generate/possible_pairs.h"

#include <map>

#include "core/error.h"
#include "harness/generate/case_drawer.h"
#include "harness/generate/schedule.h"

namespace attncheck {
namespace {

constexpr int64_t kIndices = 200;  // every scheduled kind of case comes among these
constexpr int kRounds = 3;

class PairSearch {
 public:
  PairSearch(const CaseSource& source, const Levels& levels)
      : source_(source), levels_(levels), partners_(levels.size()), examples_(levels.size()) {}

  // Draws a spec, and then asks it for a level that is rare or not yet seen.
  void sample(int64_t index, KeyedRandom random) {
    CaseDrawer& drawer = drawers_.try_emplace(index, source_, index).first->second;
    if (is_empty_case(drawer.context())) return;
    const Origin origin = drawer.at_random(random).origin;
    add(origin);
    for (size_t level = 0; level < levels_.size(); ++level) {
      const KeyedRandom own = random[static_cast<int64_t>(level)];
      if (examples_[level].empty() && own.chance(0.25)) ask(origin, level, own);
    }
  }

  // For each pair that is still missing, asks a spec that has one level for the other.
  void complete(KeyedRandom random) {
    for (size_t a = 0; a < levels_.size(); ++a) {
      for (size_t b = 0; b < levels_.size() && !examples_[a].empty(); ++b) {
        if (partners_[a][b] || levels_.factor_of(a).levels[b] || examples_[b].empty()) continue;
        const KeyedRandom own = random[static_cast<int64_t>(a * levels_.size() + b)];
        ask(examples_[a][own.below(std::ssize(examples_[a]))], b, own);
      }
    }
  }

  std::vector<LevelSet> take() { return std::move(partners_); }

 private:
  using Origin = std::shared_ptr<const SpecOrigin>;

  void ask(const Origin& origin, size_t level, KeyedRandom random) {
    if (!levels_.is_open(level, origin->choices) || is_slow_to_draw(*origin)) return;
    Redraw redraw = static_cast<const Redraw&>(*origin);
    redraw.steering.add(levels_.wish_for(level, origin->choices, random));
    if (const std::optional<AnySpec> spec = drawers_.at(origin->index).steered(redraw)) add(spec->origin);
  }

  void add(const Origin& origin) {
    const LevelSet set = levels_.of(origin->choices);
    for (const size_t level : members_of(set)) {
      const LevelSet partners = partners_[level] | (set & ~levels_.factor_of(level).levels);
      if (partners != partners_[level]) examples_[level].push_back(origin);
      partners_[level] = partners;
    }
  }

  const CaseSource& source_;
  const Levels& levels_;
  std::map<int64_t, CaseDrawer> drawers_;
  std::vector<LevelSet> partners_;
  std::vector<std::vector<Origin>> examples_;  // for each level, the specs that gave it a new partner
};

}  // namespace

std::vector<LevelSet> possible_pairs(const CaseSource& source, const Levels& levels) {
  const KeyedRandom random(0);
  PairSearch search(source, levels);
  for (int64_t index = 0; index < kIndices; ++index) {
    try {
      search.sample(index, random[index]);
    } catch (const BadInput&) {
      continue;  // the settings leave no case at this index, which the run says if it gets there
    }
  }
  for (int round = 0; round < kRounds; ++round) search.complete(random("complete")[round]);
  return search.take();
}

}  // namespace attncheck
