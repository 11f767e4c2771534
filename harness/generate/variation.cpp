#include "harness/generate/variation.h"

#include <algorithm>
#include <array>
#include <stdexcept>

#include "harness/generate/case_drawer.h"

namespace attncheck {
namespace {

constexpr int kAttempts = 40;
constexpr int64_t kMostWishes = 3;

// With those that follow: another dtype takes the types of the cache and of the output with it.
constexpr int64_t kMostChangedSettings = 6;

// A neighbour of a size, or the end of the tile that it lies in. Every step is small, so the cost stays.
int64_t nudged(int64_t size, KeyedRandom random) {
  constexpr std::array<int64_t, 6> kSteps{-8, -1, -1, 1, 1, 8};
  if (size < 16) return size + (random.chance(0.5) ? 1 : -1);
  if (random("edge").chance(0.6)) return size + kSteps.at(random.below(std::ssize(kSteps)));
  const int64_t tile = int64_t{16} << random("tile").below(size < 128 ? 1 : 4);
  return round_up(size, tile) + random("side").below(3) - 1;
}

Wish wish_for(const Setting& setting, const Chosen& chosen, KeyedRandom random) {
  Wish wish{setting.name, random("turn").below(std::ssize(chosen.drawn)), random("salt").bits()};
  if (!chosen.is_open || random("again").chance(0.1)) return wish;
  const Value& old = chosen.drawn[wish.turn];
  const auto* size = std::get_if<int64_t>(&old);
  // Only lengths and counts: the widths of rows have rules of their own, which their proposals keep.
  if (size != nullptr && setting.least <= 0 && setting.off != old && random("nudge").chance(0.5)) {
    wish.value = std::clamp(nudged(*size, random("step")), setting.least, setting.most);
  } else {
    wish.accepts = [old](const Value& value) { return value != old; };
  }
  return wish;
}

// Sizes decide more of a kernel's branches than any one flag, and so are picked more often.
std::vector<const Setting*> settings_to_pick(const AllowedSettings& allowed, const Choices& choices) {
  std::vector<const Setting*> settings;
  for (const Setting& setting : allowed.all()) {
    const auto found = choices.find(setting.name);
    if (found == choices.end() || found->second.drawn.empty()) continue;
    const size_t shares = !found->second.is_open ? 1 : setting.kind == Setting::Kind::integer ? 8 : 4;
    settings.insert(settings.end(), shares, &setting);
  }
  return settings;
}

int64_t changed_settings(const AllowedSettings& allowed, const Choices& before, const Choices& after) {
  return std::ranges::count_if(allowed.all(), [&](const Setting& setting) {
    const auto values_in = [&](const Choices& choices) {
      const auto found = choices.find(setting.name);
      return found == choices.end() ? std::vector<Value>{} : found->second.values;
    };
    return values_in(before) != values_in(after);
  });
}

}  // namespace

AnySpec variation_of(const AnySpec& parent, const CaseSource& source, KeyedRandom random) {
  if (!parent.origin) throw std::logic_error("only a spec from a CaseSource can be varied");
  const SpecOrigin& origin = *parent.origin;
  CaseDrawer drawer(source, origin.index);
  Redraw same = static_cast<const Redraw&>(origin);
  same.steering.values_seed = random("values").bits();
  const std::vector<const Setting*> settings = settings_to_pick(source.allowed, origin.choices);
  for (int attempt = 0; attempt < kAttempts && !settings.empty(); ++attempt) {
    Redraw redraw = same;
    for (int64_t left = random[attempt].below(kMostWishes); left >= 0; --left) {
      const KeyedRandom pick = random[attempt][left];
      const Setting& setting = *settings[pick.below(std::ssize(settings))];
      redraw.steering.add(wish_for(setting, origin.choices.at(setting.name), pick));
    }
    std::optional<AnySpec> spec = drawer.steered(redraw);
    const int64_t changed =
        spec ? changed_settings(source.allowed, origin.choices, spec->origin->choices) : 0;
    if (changed > 0 && changed <= kMostChangedSettings) return std::move(*spec);
  }
  std::optional<AnySpec> spec = drawer.steered(same);  // pins leave nothing else to change
  return spec ? std::move(*spec) : drawer.at_random(random);
}

}  // namespace attncheck
