#include "harness/diagnose/pattern_search.h"

#include <algorithm>

#include "harness/diagnose/patterns.h"

namespace attncheck {
namespace {

constexpr int64_t kCasesSought = 4;
constexpr int64_t kCasesPerMiss = 3;

int64_t cases_needed(const Fit& fit) { return fit.strength == Strength::strong ? 2 : 3; }

}  // namespace

void PatternSearch::add(const JudgedCase& failed, const Rerunner& rerunner) {
  HypothesisTester tester(failed, rerunner, has_begun_ ? &held_ : nullptr);
  if (rerunner.operation().probes != nullptr) rerunner.operation().probes(tester);
  traced_copies(tester);
  output_patterns(tester);
  neutral_arguments(tester);
  misread_inputs(tester);
  if (!has_begun_) {
    ruled_out_ = tester.ruled_out();
  } else if (rerunner.is_out_of_time() || (tester.abstains() && tester.fits().empty())) {
    return;
  }
  add(tester.fits());
}

void PatternSearch::add(const std::vector<Fit>& fits) {
  std::vector<Fit> kept = std::exchange(has_begun_, true) ? held_ : fits;
  std::erase_if(kept, [&](const Fit& fit) { return std::ranges::count(fits, fit.claim, &Fit::claim) == 0; });
  if (kept.empty()) {
    ++misses_;
    return;
  }
  for (Fit& fit : kept)
    fit.strength = std::max(fit.strength, std::ranges::find(fits, fit.claim, &Fit::claim)->strength);
  held_ = std::move(kept);
  ++cases_;
}

std::vector<Fit> PatternSearch::leaders() const {
  std::vector<Fit> best;
  for (const Fit& fit : held_) {
    if (fit.strength == Strength::slight || (!best.empty() && fit.evidence > best[0].evidence)) continue;
    if (!best.empty() && fit.evidence < best[0].evidence) best.clear();
    const auto has_cause = [&](const Fit& other) { return std::string_view(other.cause) == fit.cause; };
    if (std::ranges::none_of(best, has_cause)) best.push_back(fit);
  }
  // These say less than any other cause that fits as well.
  const auto is_vague = [](const Fit& fit) {
    return contains({cause::kWrongIndex, cause::kWrongLse}, fit.cause);
  };
  if (!std::ranges::all_of(best, is_vague)) std::erase_if(best, is_vague);
  return best;
}

bool PatternSearch::wants_more() const { return !held_.empty() && cases_ < kCasesSought && misses_ < 2; }

bool PatternSearch::lacks_second_case() const {
  const std::vector<Fit> best = leaders();
  return cases_ == 1 && misses_ == 0 && best.size() == 1 && best[0].strength == Strength::strong;
}

bool PatternSearch::gives_output() const {
  return !result().cause.empty() && leaders()[0].evidence <= Evidence::partial;
}

Diagnosis PatternSearch::result() const {
  const std::vector<Fit> best = leaders();
  if (best.empty() || kCasesPerMiss * misses_ > cases_) return {};
  if (best.size() > 1) {
    Names claims;
    for (const Fit& fit : best) claims.push_back(fit.claim);
    return {.unsure = cases_ > 1 ? "several causes fit: " + join(claims, "; or ") : ""};
  }
  const Fit& fit = best[0];
  const std::string text = fit.claim + (fit.particulars.empty() ? "" : ": " + which_case_ + fit.particulars);
  if (cases_ >= cases_needed(fit)) return {fit.cause, text};
  if (cases_ == 1 && fit.strength != Strength::strong) return {};
  return {.unsure = "too few failures were seen to be sure, but this fits: " + text};
}

}  // namespace attncheck
