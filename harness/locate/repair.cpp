#include "harness/locate/repair.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <tuple>

#include "core/keyed_random.h"
#include "harness/mutate/mutant.h"

namespace attncheck {
namespace {

// A change can make a loop endless. A call that ended in a fault has counted no steps.
int64_t budget_for(const CoveredCase& covered) { return 4 * steps_of(covered.work) + 2'000'000; }

// The others remove something, which can hide a bug but seldom mends one.
bool may_mend(const Change& change) {
  return change.kind == ChangeKind::comparison || change.kind == ChangeKind::constant ||
         change.kind == ChangeKind::operands ||
         (change.kind == ChangeKind::rounding && change.text.find(';') == std::string::npos);
}

// A change to all copies of an expression comes before those to one. Kinds and lines take turns, so that
// neither the constants nor one unrolled loop use up the time.
std::vector<Mutant> candidates(CoveredCases& cases, const Spectrum& spectrum,
                               const std::unordered_set<uint64_t>& first) {
  struct Candidate {
    Mutant mutant;
    double cost = 0;  // about how many changes are as likely to mend the kernel
  };
  std::vector<Candidate> all;
  std::unordered_set<uint32_t> seen;
  std::map<std::pair<ChangeKind, uint64_t>, double> on_line;
  std::map<ChangeKind, double> lines;
  for (const KernelCoverage& kernel : cases.failing.front().work.coverage) {
    const Sites& sites = cases.sites.of(kernel.listing);
    for (int32_t statement = 0; statement < std::ssize(kernel.reached); ++statement) {
      if (kernel.reached[statement] == 0) continue;
      const Spectrum::Counts counts = spectrum.of_line(sites, statement);
      double cost = first.contains(sites.site_of(statement)) ? 0.05 : 1;
      cost *= (1.0 + static_cast<double>(counts.passing)) / (1.0 + static_cast<double>(cases.passing.size()));
      if (counts.failing < std::ssize(cases.failing)) cost *= 10;  // a fault ends a call early
      const uint64_t expression = sites.expression_of(statement);
      const auto copies = static_cast<double>(sites.statements_of(expression).size());
      for (const Change& change : changes_of(sites.listing(), statement)) {
        if (!may_mend(change)) continue;
        if (on_line[{change.kind, sites.line_of(statement)}]++ == 0) ++lines[change.kind];
        const Mutant whole{expression, change, &sites, statement};
        if (copies > 1 && seen.insert(whole.id()).second) all.push_back({whole, cost / copies});
        all.push_back({{sites.site_of(statement), change, &sites, statement}, cost});
      }
    }
  }
  for (auto& [mutant, cost] : all)
    cost *=
        lines[mutant.change.kind] * on_line[{mutant.change.kind, mutant.sites->line_of(mutant.statement)}];
  std::ranges::stable_sort(all, {}, &Candidate::cost);
  std::vector<Mutant> ordered;
  for (Candidate& candidate : all) ordered.push_back(std::move(candidate.mutant));
  return ordered;
}

class RepairSearch {
 public:
  RepairSearch(CoveredCases& cases, const KernelFn& kernel) : cases_(cases), kernel_(kernel) {}

  bool can_edit() const { return can_edit_; }

  // On a tiny case, many changes hide a bug by chance. So all the other cases must pass too.
  bool mends(const Mutant& mutant) {
    const auto passes = [&](const CoveredCase& covered) {
      return !cases_.is_out_of_time() && passes_with(mutant, covered);
    };
    return std::ranges::all_of(cases_.failing, passes) && std::ranges::all_of(cases_.passing, passes);
  }

 private:
  bool passes_with(const Mutant& mutant, const CoveredCase& covered) {
    CaseCheck check(covered.check.record(), covered.check.contract());
    const Verdict& verdict =
        check.run(mutated(kernel_, {mutant}, cases_.sites, covered.work.coverage, budget_for(covered)));
    if (verdict.outcome == Outcome::skip && !verdict.cannot_emulate) can_edit_ = false;
    return verdict.outcome == Outcome::pass || verdict.outcome == Outcome::weak;
  }

  CoveredCases& cases_;
  const KernelFn& kernel_;
  bool can_edit_ = true;
};

}  // namespace

std::optional<SuspectLine> find_repair(CoveredCases& cases, const Spectrum& spectrum,
                                       const std::unordered_set<uint64_t>& first, const KernelFn& kernel) {
  RepairSearch search(cases, kernel);
  int tried = 0;
  const std::vector<Mutant> all = candidates(cases, spectrum, first);
  for (const Mutant& mutant : all) {
    if (cases.is_out_of_time() || !search.can_edit()) break;
    ++tried;
    if (!search.mends(mutant)) continue;
    if (getenv("RDEBUG")) fmt::print(stderr, "repair at {} of {}\n", tried, all.size());
    const size_t passing = cases.passing.size();
    return SuspectLine{
        mutant.line(),
        fmt::format("if {} in `{}`, {}{}", mutant.change.words,
                    mutant.sites->listing().text_of(mutant.statement),
                    count_of(std::ssize(cases.failing), "failing case passes", "failing cases pass"),
                    passing == 0 ? "" : fmt::format(", and {} more still do", passing))};
  }
  if (getenv("RDEBUG")) fmt::print(stderr, "no repair after {} of {}\n", tried, all.size());
  return std::nullopt;
}

}  // namespace attncheck
