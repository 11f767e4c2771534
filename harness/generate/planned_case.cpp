#include "harness/generate/planned_case.h"

#include <algorithm>
#include <list>
#include <mutex>

#include "core/error.h"
#include "harness/generate/planner.h"
#include "harness/generate/schedule.h"

namespace attncheck {
namespace {

// All that a plan depends on. A kept plan holds its BatchOrders, so no other can have their addresses.
std::string identity_of(const CaseSource& source) {
  std::string text = fmt::format("{} {} {} {} {}", source.operation->name, static_cast<int>(source.size),
                                 source.seed, source.most_trials, source.narrowed_contract().to_json());
  for (const Setting& setting : source.allowed.all())
    text += source.allowed.is_pinned(setting.name) ? '1' : '0';
  for (const CaseKind& kind : source.kinds) {
    text += fmt::format("; {} {} {} {}", join(kind.pins), kind.given.scale, kind.given.window,
                        static_cast<const void*>(kind.batches.get()));
  }
  return text;
}

// The last few plans are kept here and not in their sources, which callers copy and change at will.
std::optional<Redraw> kept_plan(const CaseSource& source, int64_t index) {
  constexpr size_t kKept = 4;
  static std::mutex mutex;
  static std::list<std::pair<std::string, Planner>> plans;  // the latest first
  const std::string identity = identity_of(source);
  const std::lock_guard lock(mutex);
  const auto found = std::ranges::find_if(plans, [&](const auto& plan) { return plan.first == identity; });
  if (found == plans.end()) {
    plans.emplace_front(identity, source);
    if (plans.size() > kKept) plans.pop_back();
  } else {
    plans.splice(plans.begin(), plans, found);
  }
  return plans.front().second.plan(index);
}

// Asks for three levels at random, so that a long run goes on meeting the rare triples.
Redraw with_any_triple(const SpecOrigin& origin, const Levels& levels, KeyedRandom random) {
  Redraw redraw = static_cast<const Redraw&>(origin);
  for (int i = 0; i < 3 && levels.size() > 0; ++i) {
    const auto level = static_cast<size_t>(random[i].below(static_cast<int64_t>(levels.size())));
    redraw.steering.add(levels.wish_for(level, origin.choices, random[i]));
  }
  return redraw;
}

}  // namespace

AnySpec planned_case(const CaseSource& source, int64_t index) {
  const KeyedRandom random = source.random()[index];
  CaseDrawer drawer(source, index);
  if (index < kPlannedCases) {
    const std::optional<Redraw> plan = kept_plan(source, index);
    std::optional<AnySpec> spec = plan ? drawer.steered(*plan) : std::nullopt;
    return spec ? std::move(*spec) : drawer.at_random(random);
  }
  AnySpec drawn = drawer.at_random(random);
  if (is_empty_case(drawer.context()) || random("steered").chance(0.5)) return drawn;
  return drawer.steered(with_any_triple(*drawn.origin, Levels(source.allowed), random("triple")))
      .value_or(drawn);
}

}  // namespace attncheck
