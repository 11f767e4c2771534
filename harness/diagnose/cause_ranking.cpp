#include "harness/diagnose/cause_ranking.h"

#include <algorithm>
#include <map>
#include <set>

#include "core/error.h"

namespace attncheck {
namespace {

constexpr int64_t kEnoughCases = 4;  // then one of them may be another fault's
constexpr int64_t kMostCases = 8;    // it takes about as many to tell one looser contract from another

bool same_cause(const Fit& a, const Fit& b) { return std::string_view(a.cause) == b.cause; }

}  // namespace

void CauseRanking::add(const std::vector<Fit>& fits) {
  fits_.insert(fits_.end(), fits.begin(), fits.end());
  case_of_.resize(fits_.size(), cases_++);
}

// Of the cause of `fit`. Its words are those of the claim that most cases bear out, from the earliest case.
CauseRanking::Standing CauseRanking::standing_of(const Fit& fit) const {
  std::map<int64_t, Evidence> best;
  std::map<std::string, std::set<int64_t>> support;
  Standing standing{&fit, 0, 0, Evidence::exact, Strength::slight};
  for (size_t i = 0; i < fits_.size(); ++i) {
    if (!same_cause(fits_[i], fit)) continue;
    Evidence& evidence = best.try_emplace(case_of_[i], fits_[i].evidence).first->second;
    evidence = std::min(evidence, fits_[i].evidence);
    support[fits_[i].claim].insert(case_of_[i]);
    standing.strength = std::max(standing.strength, fits_[i].strength);
  }
  const auto rank = [&](const Fit& f) { return std::pair(-std::ssize(support[f.claim]), f.evidence); };
  for (const Fit& other : fits_) {
    if (same_cause(other, fit) && rank(other) < rank(*standing.fit)) standing.fit = &other;
  }
  for (const auto& entry : best) standing.evidence = std::max(standing.evidence, entry.second);
  standing.cases = std::ssize(best);
  standing.cases_of_claim = std::ssize(support[standing.fit->claim]);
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
  // What is fitted to a row or two of one case can mimic their rounding errors, and so does not outrank
  // those.
  const auto rank = [](const Standing& s) {
    const bool may_mimic = s.evidence == Evidence::fitted && s.cases == 1 && s.strength < Strength::strong;
    return std::pair(-s.cases, may_mimic ? Evidence::looser : s.evidence);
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
  if (best[0].evidence == Evidence::looser) return cases_ < kMostCases;
  const bool is_sure = best[0].evidence == Evidence::exact && best[0].strength == Strength::strong;
  return cases_ < (is_sure ? 2 : kEnoughCases);
}

bool CauseRanking::is_circumstantial() const {
  const std::vector<Standing> best = leaders();
  return !best.empty() && best[0].evidence == Evidence::circumstantial;
}

Diagnosis CauseRanking::result() const {
  const std::vector<Standing> best = leaders();
  if (best.empty()) {
    const auto everywhere = std::ranges::find_if(fits_, [&](const Fit& f) {
      return f.evidence != Evidence::circumstantial && standing_of(f).cases == cases_;
    });
    if (everywhere == fits_.end()) return {};
    return {.unsure = "the evidence is too slight to be sure, but this fits: " +
                      standing_of(*everywhere).fit->claim};
  }
  const Fit& fit = *best[0].fit;
  Names claims;
  for (const Standing& standing : best) claims.push_back(standing.fit->claim);
  if (best.size() > 1) return {.unsure = "several causes fit: " + join(claims, "; or ")};
  if (best[0].evidence == Evidence::circumstantial && cases_ < 2) {
    const std::string sign = fit.particulars.empty() ? "the output" : fit.particulars + ", which";
    return {.unsure = fmt::format("no cause is certain, but {} suggests that {}", sign, fit.claim)};
  }
  if (fit.evidence == Evidence::looser) {
    const std::string tried =
        cases_ > 1 ? fmt::format(" ({} of {} failures tried)", best[0].cases_of_claim, cases_) : "";
    return {fit.cause, fit.claim + tried + (fit.particulars.empty() ? "" : "; " + fit.particulars)};
  }
  const bool is_reported_case = case_of_[&fit - fits_.data()] == 0;
  return {fit.cause,
          fit.particulars.empty() || !is_reported_case ? fit.claim : fit.claim + ": " + fit.particulars};
}

Diagnosis CauseRanking::result_of_file() const {
  Diagnosis found = result();
  if (found.cause.empty()) return found;
  const Standing best = leaders()[0];
  if (best.strength == Strength::strong || best.evidence == Evidence::looser) return found;
  return {.unsure = "one case is too little to be sure, but this fits: " + found.likely};
}

}  // namespace attncheck
