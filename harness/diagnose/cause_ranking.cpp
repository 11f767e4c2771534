#include "harness/diagnose/cause_ranking.h"

#include <algorithm>
#include <map>
#include <set>

#include "core/error.h"

namespace attncheck {
namespace {

constexpr int64_t kEnoughCases = 4;  // then one of them may be another fault's
constexpr int64_t kMostCases = 8;    // while no cause stands out

bool same_cause(const Fit& a, const Fit& b) { return std::string_view(a.cause) == b.cause; }
bool is_rounding(const Fit& fit) { return fit.evidence == Evidence::rounding; }

// The particulars are those of the reported case, or none.
std::string text_of(const Fit& fit) {
  if (fit.particulars.empty() || fit.of_case != 0) return fit.claim;
  return fit.claim + (is_rounding(fit) ? "; " : ": ") + fit.particulars;
}

// What is fitted to a row or two of one case can mimic their rounding errors.
template <class Standing>
bool may_mimic_rounding(const Standing& s) {
  return s.evidence == Evidence::fitted && s.cases == 1 && s.strength < Strength::strong;
}

}  // namespace

void CauseRanking::add(const std::vector<Fit>& fits) {
  for (const Fit& fit : fits) fits_.emplace_back(fit).of_case = cases_;
  ++cases_;
  weigh_roundings();
}

// Keeps the roundings that excuse every case. The one with the most evidence is strong if that confirms it,
// and those with none are then not worth more time.
void CauseRanking::weigh_roundings() {
  std::map<std::string, int64_t> excused;
  std::map<std::string, double> bits;
  for (const Fit& fit : fits_) {
    ++excused[fit.claim];
    bits[fit.claim] += fit.bits;
  }
  std::erase_if(fits_, [&](const Fit& fit) { return is_rounding(fit) && excused[fit.claim] < cases_; });
  Fit* best = nullptr;
  for (Fit& fit : fits_) {
    if (!is_rounding(fit)) continue;
    fit.strength = Strength::slight;
    if (best == nullptr || bits[fit.claim] > bits[best->claim]) best = &fit;
  }
  if (best == nullptr || bits[best->claim] < kConfirmingBits) return;
  best->strength = Strength::strong;
  std::erase_if(fits_, [&](const Fit& fit) { return is_rounding(fit) && bits[fit.claim] == 0; });
}

// Of the cause of `fit`. Its words are those of the claim that most cases bear out, from the earliest case.
CauseRanking::Standing CauseRanking::standing_of(const Fit& fit) const {
  std::map<int64_t, Evidence> best;
  std::map<std::string, std::set<int64_t>> support;
  Standing standing{&fit, 0, Evidence::exact, Strength::slight};
  for (const Fit& other : fits_) {
    if (!same_cause(other, fit)) continue;
    Evidence& evidence = best.try_emplace(other.of_case, other.evidence).first->second;
    evidence = std::min(evidence, other.evidence);
    support[other.claim].insert(other.of_case);
    standing.strength = std::max(standing.strength, other.strength);
  }
  const auto rank = [&](const Fit& f) {
    const bool is_unconfirmed = is_rounding(f) && f.strength == Strength::slight;
    return std::tuple(is_unconfirmed, -std::ssize(support[f.claim]), f.evidence);
  };
  for (const Fit& other : fits_) {
    if (same_cause(other, fit) && rank(other) < rank(*standing.fit)) standing.fit = &other;
  }
  for (const auto& entry : best) standing.evidence = std::max(standing.evidence, entry.second);
  standing.cases = std::ssize(best);
  return standing;
}

// The causes that fit the most cases, with the best evidence. Only what reproduces outputs may miss a case.
std::vector<CauseRanking::Standing> CauseRanking::leaders() const {
  std::vector<Standing> all;
  std::set<std::string_view> seen;
  for (const Fit& fit : fits_) {
    if (!seen.insert(fit.cause).second) continue;
    const Standing standing = standing_of(fit);
    const int64_t excused = cases_ >= kEnoughCases && standing.evidence <= Evidence::fitted ? 1 : 0;
    if (standing.strength > Strength::slight && standing.cases + excused >= cases_) all.push_back(standing);
  }
  if (may_be_rounding()) std::erase_if(all, may_mimic_rounding<Standing>);
  if (is_reproduced_by_rounding())
    std::erase_if(all, [](const Standing& s) { return s.evidence != Evidence::rounding; });
  // A confirmed rounding has already beaten a fitted factor, row by row.
  const auto rank = [](const Standing& s) {
    const bool is_confirmed = s.evidence == Evidence::rounding;
    return std::tuple(-s.cases, is_confirmed ? Evidence::fitted : s.evidence, !is_confirmed);
  };
  if (all.empty()) return all;
  const auto best = rank(std::ranges::min(all, {}, rank));
  std::erase_if(all, [&](const Standing& s) { return rank(s) != best; });
  return all;
}

bool CauseRanking::wants_more() const {
  const std::vector<Standing> best = leaders();
  if (best.size() != 1) {
    const auto is_open = [&](const Fit& fit) { return standing_of(fit).cases + 1 >= cases_; };
    return cases_ < kMostCases && std::ranges::any_of(fits_, is_open);
  }
  // An argument that is only rounded or cut short seems to be ignored wherever it is small.
  if (std::string_view(best[0].fit->cause) == cause::kIgnoredArgument) return cases_ < kMostCases;
  const bool is_sure = best[0].evidence == Evidence::exact && best[0].strength == Strength::strong;
  return cases_ <
         (is_sure ? 3 : kEnoughCases);  // the first two share their values, as one is shrunk from the other
}

bool CauseRanking::may_be_rounding() const { return std::ranges::any_of(fits_, is_rounding); }

// In every case. No bug then has a better claim, even if the rounding is not confirmed.
bool CauseRanking::is_reproduced_by_rounding() const {
  std::set<int64_t> reproduced;
  for (const Fit& fit : fits_) {
    if (fit.bits > 0) reproduced.insert(fit.of_case);
  }
  return std::ssize(reproduced) == cases_;
}

bool CauseRanking::is_circumstantial() const {
  const std::vector<Standing> best = leaders();
  return !best.empty() && best[0].evidence == Evidence::circumstantial;
}

bool CauseRanking::is_settled() const {
  const std::vector<Standing> best = leaders();
  return best.size() == 1 &&
         (best[0].evidence <= Evidence::partial || best[0].evidence == Evidence::rounding);
}

Diagnosis CauseRanking::result() const {
  const std::vector<Standing> best = leaders();
  if (best.empty()) {
    const Fit* nearest = nullptr;
    for (const Fit& fit : fits_) {
      if (fit.evidence > Evidence::fitted || standing_of(fit).cases < cases_) continue;
      if (nearest == nullptr || fit.strength > nearest->strength) nearest = &fit;
    }
    if (nearest == nullptr) return {};
    return {.unsure =
                "the evidence is too slight to be sure, but this fits: " + standing_of(*nearest).fit->claim};
  }
  const Fit& fit = *best[0].fit;
  Names claims;
  for (const Standing& standing : best) claims.push_back(standing.fit->claim);
  if (best.size() > 1) return {.unsure = "several causes fit: " + join(claims, "; or ")};
  if (best[0].evidence == Evidence::circumstantial && cases_ < 2) {
    const std::string sign = fit.particulars.empty() ? "the output" : fit.particulars + ", which";
    return {.unsure = fmt::format("no cause is certain, but {} suggests that {}", sign, fit.claim)};
  }
  return {fit.cause,
          text_of(fit) + (fit.declaration.empty() ? "" : "; it passes with " + declaration_of(fit))};
}

// A rounding is declared for the reported case's type, and for those in which it was seen.
std::string CauseRanking::declaration_of(const Fit& fit) const {
  if (fit.by_type.empty()) return fit.declaration;
  std::map<std::string, std::set<std::string>> tables{{fit.type_table, {fit.by_type}}};
  for (const Fit& other : fits_) {
    if (other.claim == fit.claim && other.bits > 0 && !other.by_type.empty())
      tables[other.type_table].insert(other.by_type);
  }
  Names texts;
  for (const auto& [name, entries] : tables)
    texts.push_back(fmt::format(R"("{}": {{{}}})", name, join(Names(entries.begin(), entries.end()))));
  return fmt::format(R"("arithmetic": {{{}}})", join(texts));
}

Diagnosis CauseRanking::result_of_file() const {
  Diagnosis found = result();
  if (found.cause.empty()) return found;
  const Standing best = leaders()[0];
  if (best.strength == Strength::strong) return found;
  return {.unsure = "one case is too little to be sure, but this fits: " + text_of(*best.fit)};
}

}  // namespace attncheck
