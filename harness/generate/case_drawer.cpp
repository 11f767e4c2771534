#include "harness/generate/case_drawer.h"

#include <algorithm>
#include <map>

#include "core/error.h"

namespace attncheck {

bool is_slow_to_draw(const SpecOrigin& origin) {
  constexpr size_t kMostValues = 300;
  return std::ranges::any_of(origin.choices,
                             [](const auto& choice) { return choice.second.values.size() > kMostValues; });
}

CaseDrawer::CaseDrawer(const CaseSource& source, const CaseKind& kind, const GivenBatch* batch)
    : operation_(*source.operation),
      context_{source.narrowed_contract(), source.size, 0, source.most_trials},
      given_{kind.given.scale, kind.given.window, batch} {
  for (const std::string& pin : kind.pins) context_.contract.supports.pin(pin);
}

CaseDrawer::CaseDrawer(const CaseSource& source, int64_t index)
    : CaseDrawer(source, source.kind_of(index), source.batch_of(index)) {
  index_ = context_.index = index;
}

std::optional<AnySpec> CaseDrawer::steered(const Redraw& redraw) {
  context_.index = redraw.is_scheduled ? index_ : 0;
  Draw draw(redraw.steering, context_.contract.supports, given_);
  AnySpec spec = operation_.generator(draw, context_);
  conflict_ = draw.conflict();
  if (!conflict_.empty()) return std::nullopt;
  spec.origin = std::make_shared<const SpecOrigin>(SpecOrigin{redraw, draw.take_choices()});
  return spec;
}

std::optional<AnySpec> CaseDrawer::first_to_fit(KeyedRandom random, int attempts, bool is_scheduled) {
  std::map<std::string, int> conflicts;
  for (int attempt = 0; attempt < attempts; ++attempt) {
    if (auto spec = steered({index_, is_scheduled, {random[attempt].bits()}})) return spec;
    ++conflicts[conflict_];
  }
  conflict_ = std::ranges::max_element(conflicts, {}, [](const auto& entry) { return entry.second; })->first;
  return std::nullopt;
}

AnySpec CaseDrawer::at_random(KeyedRandom random) {
  std::optional<AnySpec> spec = first_to_fit(random, kAttempts, true);
  // The batch is known to fit case 0, if not the rare kind that is due at this one.
  if (!spec && given_.batch != nullptr) spec = first_to_fit(random, kAttempts, false);
  if (!spec) reject("no case fits the contract and --set together: '{}' conflicts with the rest", conflict_);
  return std::move(*spec);
}

std::string CaseDrawer::conflict(KeyedRandom random, int attempts) {
  return first_to_fit(random, attempts, true) ? "" : conflict_;
}

}  // namespace attncheck
