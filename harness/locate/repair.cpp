#include "harness/locate/repair.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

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

using Lines = std::unordered_set<uint64_t>;

class RepairSearch {
 public:
  RepairSearch(CoveredCases& cases, const KernelFn& kernel) : cases_(cases), kernel_(kernel) {
    for (const CoveredCase& covered : cases.failing) add_lines(covered.work, failing_lines_);
  }

  // A change that mends only some of the failing cases may be chance, so the search goes on after it.
  std::optional<Repair> run(std::vector<Mutant> left) {
    std::optional<Repair> best;
    int64_t most_mended = 0;
    for (auto next = left.begin(); next != left.end() && can_edit_ && !cases_.is_out_of_time(); ++next) {
      const std::optional<Lines> avoided = lines_avoided_by(*next);
      if (!avoided) continue;
      if (avoided->size() <= kMostAvoidedLines) {
        if (mended_ <= most_mended) continue;
        most_mended = mended_;
        const bool mends_all = mended_ == std::ssize(cases_.failing);
        best = {suspect(*next, ""), mended_ == 1 || !mends_all};
        if (mends_all) break;
      }
      if (best) continue;
      best = {suspect(*next, fmt::format("; but none then runs {} lines that they ran", avoided->size())),
              true};
      std::stable_partition(next + 1, left.end(), [&](const Mutant& mutant) {
        return avoided->contains(mutant.sites->line_of(mutant.statement));
      });
    }
    return best;
  }

 private:
  // A change that leaves more lines unused has probably just led the cases around the bug.
  static constexpr size_t kMostAvoidedLines = 3;

  void add_lines(const EmulatedWork& work, Lines& lines) {
    for (const KernelCoverage& kernel : work.coverage) {
      const Sites& sites = cases_.sites.of(kernel.listing);
      for (int32_t statement = 0; statement < std::ssize(kernel.reached); ++statement) {
        if (kernel.reached[statement] != 0) lines.insert(sites.line_of(statement));
      }
    }
  }

  // Nothing unless the other cases pass too: on one tiny case, many changes hide a bug by chance. A third of
  // the failing ones may go on failing, since the kernel may have a second bug.
  std::optional<Lines> lines_avoided_by(const Mutant& mutant) {
    EmulatedWork work;
    const auto passes = [&](const CoveredCase& covered) { return passes_with(mutant, covered, work); };
    if (!passes(cases_.failing.front())) return std::nullopt;
    mended_ = 1;
    for (int64_t i = 1, left = 0; i < std::ssize(cases_.failing); ++i) {
      ++(passes(cases_.failing[i]) ? mended_ : left);
      if (3 * left > std::ssize(cases_.failing)) return std::nullopt;
    }
    if (!std::ranges::all_of(cases_.passing, passes)) return std::nullopt;
    Lines reached;
    add_lines(work, reached);
    Lines avoided = failing_lines_;
    std::erase_if(avoided, [&](uint64_t line) { return reached.contains(line); });
    return avoided;
  }

  bool passes_with(const Mutant& mutant, const CoveredCase& covered, EmulatedWork& work) {
    CaseCheck check(covered.check.record(), covered.check.contract());
    const Verdict& verdict = check.run(recording_work(
        mutated(kernel_, {mutant}, cases_.sites, covered.work.coverage, budget_for(covered)), work));
    if (verdict.outcome == Outcome::skip && !verdict.cannot_emulate) can_edit_ = false;
    return verdict.outcome == Outcome::pass || verdict.outcome == Outcome::weak;
  }

  SuspectLine suspect(const Mutant& mutant, const std::string& caveat) const {
    const size_t passing = cases_.passing.size();
    std::string reason = fmt::format(
        "if {} in `{}`, {} of {} {}", mutant.change.words, mutant.sites->listing().text_of(mutant.statement),
        mended_, count_of(std::ssize(cases_.failing), "failing case"), mended_ == 1 ? "passes" : "pass");
    if (passing > 0)
      reason += fmt::format(", as {} the {} that passed", passing == 1 ? "does" : "do", passing);
    return {mutant.line(), reason + caveat};
  }

  CoveredCases& cases_;
  const KernelFn& kernel_;
  Lines failing_lines_;
  int64_t mended_ = 0;  // failing cases, by the latest change
  bool can_edit_ = true;
};

}  // namespace

std::optional<Repair> find_repair(CoveredCases& cases, const Spectrum& spectrum,
                                  const std::unordered_set<uint64_t>& first, const KernelFn& kernel) {
  if (!cases.are_enough()) return std::nullopt;
  return RepairSearch(cases, kernel).run(candidates(cases, spectrum, first));
}

}  // namespace attncheck
