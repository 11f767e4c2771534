#include "harness/generate/planner.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/error.h"
#include "core/limits.h"
#include "harness/generate/schedule.h"

namespace attncheck {
namespace {

// A case stays as it was drawn, or is steered, or is steered with one feature on and all the others off. Real
// kernels have fast paths that any mask or bias turns off, and many skip a case for one feature that they
// lack.
enum class Role : uint8_t { drawn, steered, one_feature };

// No schedule's period is a multiple of 7, so each rare kind of case comes in each role.
constexpr std::array kRoles{Role::drawn,       Role::steered, Role::one_feature, Role::steered,
                            Role::one_feature, Role::steered, Role::one_feature};

constexpr int64_t kAloneEvery = 40;  // cases, at most, for each feature
constexpr int kTries = 12;           // of one change each, in a case
constexpr int kMostChanges = 8;
constexpr double kLengthAlone = 6;  // the worth, in pairs, of a length that a feature has not met alone

// The cost, in pairs, of each case by which a level is past its share. It falls in a run that is longer than
// usual, as the gains do.
constexpr double kDrift = 0.02;
constexpr double kUsualRun = 200;

// Below this a change is not worth making, so a run whose combinations are all met is left to chance.
constexpr double kLeastGain = 1e-3;

}  // namespace

Planner::Planner(CaseSource source)
    : source_(std::move(source)),
      levels_(source_.allowed),
      unmet_(levels_),
      alone_(levels_.size()),
      drift_(levels_.size()) {
  const auto features =
      std::ranges::count_if(levels_.factors(), [](const auto& factor) { return factor.off.has_value(); });
  most_features_ = std::max<size_t>(4, features / 3);
  for (const Levels::Factor& factor : levels_.factors()) {
    const Setting& setting = source_.allowed.setting(factor.setting);
    if (factor.is_size && setting.least == 0 && setting.most == limits::kTokens) lengths_ |= factor.levels;
  }
}

const std::optional<Redraw>& Planner::plan(int64_t index) {
  while (std::ssize(planned_) <= index) planned_.push_back(plan_next());
  return planned_[index];
}

std::optional<Redraw> Planner::plan_next() {
  const int64_t index = std::ssize(planned_);
  const KeyedRandom random = source_.random()[index];
  CaseDrawer drawer(source_, index);
  Candidate best;
  try {
    best.origin = drawer.at_random(random).origin;
  } catch (const BadInput&) {
    return std::nullopt;  // only the drawing of this case is to fail
  }
  if (is_empty_case(drawer.context())) return *best.origin;
  best.levels = levels_.of(best.origin->choices);
  const Role role = kRoles.at(index % std::ssize(kRoles));
  if (role != Role::drawn && !is_slow_to_draw(*best.origin)) {
    for (const size_t level : members_of(best.levels)) --drift_[level];
    Alone* alone = role == Role::one_feature ? leave_one_feature(best, drawer, random("alone")) : nullptr;
    improve(best, alone, drawer, random("improve"));
    if (alone != nullptr) alone->met |= best.levels;
    for (const size_t level : members_of(best.levels)) ++drift_[level];
  }
  unmet_.meet(best.levels);
  return *best.origin;
}

std::optional<Planner::Candidate> Planner::candidate(CaseDrawer& drawer, const Redraw& redraw) const {
  const std::optional<AnySpec> spec = drawer.steered(redraw);
  if (!spec) return std::nullopt;
  return Candidate{spec->origin, levels_.of(spec->origin->choices)};
}

// Takes the feature that has been alone least often. Null if none is due.
Planner::Alone* Planner::leave_one_feature(Candidate& best, CaseDrawer& drawer, KeyedRandom random) {
  const Choices& choices = best.origin->choices;
  std::optional<size_t> kept;
  for (const size_t level : members_of(levels_.features_on())) {
    const auto rank = [&](size_t each) {
      return std::pair(alone_[each].cases, random[static_cast<int64_t>(each)].bits());
    };
    if (levels_.is_open(level, choices) && (!kept || rank(level) < rank(*kept))) kept = level;
  }
  if (!kept) return nullptr;
  Alone& alone = alone_[*kept];
  if (alone.cases > best.origin->index / kAloneEvery) return nullptr;
  ++alone.cases;

  Redraw redraw = static_cast<const Redraw&>(*best.origin);
  for (const Levels::Factor& factor : levels_.factors()) {
    if (factor.off) redraw.steering.add(levels_.wish_for(factor.first, choices, random));
  }
  redraw.steering.add(levels_.wish_for(*kept, choices, random));
  std::optional<Candidate> bare = candidate(drawer, redraw);
  // A nameless choice can bar some lengths, as in a batch that only decodes. So a second draw competes.
  const auto new_lengths = [&](const Candidate& each) {
    return (each.levels & lengths_ & ~alone.met).count();
  };
  redraw.steering.seed = random("second").bits();
  const std::optional<Candidate> second = alone.met.any() || !bare ? candidate(drawer, redraw) : std::nullopt;
  if (second && second->levels[*kept] && (!bare || new_lengths(*second) > new_lengths(*bare))) bare = second;
  if (!bare) return nullptr;
  best = *bare;
  return &alone;
}

// What a level is worth whatever else the case has. The specs' own odds say which values matter most and what
// they cost, so a level that has had more than its share is worth less, and one that has had less is worth
// more.
double Planner::own_worth(size_t level, const Alone* alone) const {
  const double length = std::max(1.0, static_cast<double>(planned_.size()) / kUsualRun);
  const bool is_new_length = alone != nullptr && lengths_[level] && !alone->met[level];
  return (is_new_length ? kLengthAlone : 0) -
         kDrift * static_cast<double>(drift_[level]) / std::pow(length, 3);
}

// One feature can hide the fault of another, and each is a reason for some kernel to skip the case.
bool Planner::is_crowded(const LevelSet& set, const LevelSet& before, const Alone* alone) const {
  const size_t features = (set & levels_.features_on()).count();
  return alone == nullptr && features > std::max(most_features_, (before & levels_.features_on()).count());
}

// The level that would gain most, if it took the place of its factor's present one and nothing else changed.
std::optional<size_t> Planner::most_promising(const Candidate& best, const Alone* alone,
                                              const LevelSet& tried) const {
  const Choices& choices = best.origin->choices;
  const std::vector<size_t> members = members_of(best.levels);
  const auto worth_of = [&](size_t level) {
    return unmet_.worth_with(level, best.levels, members) + own_worth(level, alone);
  };
  std::optional<size_t> found;
  double most = kLeastGain;
  for (const Levels::Factor& factor : levels_.factors()) {
    if ((alone != nullptr && factor.off) || !levels_.is_open(factor.first, choices)) continue;
    const std::vector<size_t> present = members_of(best.levels & factor.levels);
    const bool is_replaced = present.size() == 1 && choices.at(factor.setting).values.size() == 1;
    const double lost = is_replaced ? worth_of(present[0]) : 0;
    for (const size_t level : members_of(factor.levels & ~best.levels & ~tried)) {
      const double gain = worth_of(level) - lost;
      if (gain <= most || is_crowded((best.levels & ~factor.levels).set(level), best.levels, alone)) continue;
      most = gain;
      found = level;
    }
  }
  return found;
}

// Climbs from the case as it was drawn, one setting at a time.
void Planner::improve(Candidate& best, const Alone* alone, CaseDrawer& drawer, KeyedRandom random) {
  const auto worth_of = [&](const LevelSet& set) {
    double sum = unmet_.worth(set);
    for (const size_t level : members_of(set)) sum += own_worth(level, alone);
    return sum;
  };
  double worth = worth_of(best.levels);
  LevelSet tried;
  for (int attempt = 0, changes = 0; attempt < kTries && changes < kMostChanges; ++attempt) {
    const std::optional<size_t> level = most_promising(best, alone, tried);
    if (!level) return;
    tried.set(*level);
    Redraw redraw = static_cast<const Redraw&>(*best.origin);
    redraw.steering.add(levels_.wish_for(*level, best.origin->choices, random[attempt]));
    const std::optional<Candidate> next = candidate(drawer, redraw);
    const bool is_granted = next && next->levels[*level];
    const LevelSet missed =
        best.levels & ~levels_.factor_of(*level).levels & ~(is_granted ? next->levels : 0);
    if (missed.any()) unmet_.doubt(*level, missed);
    if (!is_granted || is_crowded(next->levels, best.levels, alone)) continue;
    const double next_worth = worth_of(next->levels);
    if (next_worth <= worth) continue;
    worth = next_worth;
    best = *next;
    ++changes;
  }
}

}  // namespace attncheck
