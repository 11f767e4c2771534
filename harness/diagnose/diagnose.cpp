#include "harness/diagnose/diagnose.h"

#include <algorithm>
#include <cmath>
#include <deque>

#include "core/error.h"
#include "harness/diagnose/cause_ranking.h"
#include "harness/diagnose/contracts.h"
#include "harness/diagnose/experiments.h"
#include "harness/diagnose/hypotheses.h"
#include "harness/diagnose/pattern_search.h"
#include "harness/types/error_map.h"

namespace attncheck {
namespace {

constexpr int64_t kOtherCases = 60;   // run at most, in search of more failures
constexpr size_t kMostSearched = 10;  // failures, of which some are too large to probe

bool has_wrong_output(const JudgedCase& failed) {
  const FailureKind kind = failed.verdict.kind;
  return kind == FailureKind::wrong || kind == FailureKind::not_finite || kind == FailureKind::unwritten;
}

// The fits that count where there is no other failure to refute them.
std::vector<Fit> credible_alone(std::vector<Fit> fits, const Verdict& verdict) {
  constexpr double kNearBound = 1.25;  // where a fitted factor can mimic biased rounding
  for (Fit& fit : fits) {
    if (fit.evidence == Evidence::fitted && verdict.kind == FailureKind::wrong && verdict.share < kNearBound)
      fit.strength = std::min(fit.strength, Strength::fair);
  }
  return fits;
}

std::string pattern_of(const Failure& failure) {
  const ErrorMap* own = failure.smallest.verdict.map.get();
  const bool is_dull = own == nullptr || own->cells.size() == 1;
  const bool unshrunk = is_dull && failure.unshrunk && failure.unshrunk->verdict.map;
  const Verdict& verdict = unshrunk ? failure.unshrunk->verdict : failure.smallest.verdict;
  if (!verdict.map) return "";
  const bool has_size = std::isfinite(verdict.share) && verdict.share > 1;
  return fmt::format("{}{}{}", unshrunk ? "before shrinking, " : "", verdict.map->text(),
                     has_size ? fmt::format("; up to {:.3g} times the bound", verdict.share) : "");
}

// What the kind of a failure says by itself.
std::optional<Diagnosis> cause_of_kind(const JudgedCase& failed) {
  const Verdict& verdict = failed.verdict;
  if (verdict.kind == FailureKind::unwritten) {
    const std::string where = verdict.map && verdict.map->cells.size() > 1 ? verdict.map->text() : "";
    return Diagnosis{cause::kUnwritten,
                     "part of an output is never written" + (where.empty() ? "" : ": " + where)};
  }
  if (verdict.kind == FailureKind::memory)
    return Diagnosis{cause::kOverrun, "the kernel writes outside its outputs"};
  if (verdict.invalid_access)
    return Diagnosis{cause::kOverrun,
                     "an invalid memory access, perhaps outside a tensor or through a null pointer"};
  return std::nullopt;
}

class Diagnoser {
 public:
  Diagnoser(const Failure& failure, const Contract& contract, const KernelFn& kernel, Seconds time)
      : failure_(failure), rerunner_(contract, kernel, time) {}

  Diagnosis diagnosis() {
    Diagnosis found = find_cause();
    if (found.cause.empty()) {
      if (found.unsure.empty()) found.unsure = "no known cause fits";
      if (rerunner_.is_out_of_time()) found.unsure += ", but the time ran out";
      if (const std::string pattern = pattern_of(failure_); !pattern.empty()) found.unsure += "; " + pattern;
    } else if (rerunner_.is_out_of_time()) {
      found.likely += " (the time ran out, so other causes may fit too)";
    }
    if (found.passes.empty() && failure_.smallest.verdict.kind != FailureKind::hang)
      found.passes =
          join(failure_.passes ? *failure_.passes : needed_arguments(failure_.smallest, rerunner_), ", or ");
    return found;
  }

 private:
  Diagnosis find_cause() {
    const JudgedCase& smallest = failure_.smallest;
    const FailureKind kind = smallest.verdict.kind;
    if (kind == FailureKind::hang) return {.unsure = "a hang is not looked into"};
    if (kind == FailureKind::race)
      return {cause::kRace, "a barrier is missing. If the race is harmless, list it under known failures"};
    if (kind == FailureKind::unrepeatable)
      return {cause::kUnrepeatable, "the result depends on timing, as with atomics, or on an earlier call"};
    if (kind == FailureKind::batch_dependent)
      return {cause::kBatchDependent, "how a request is split or tiled depends on the rest of its batch"};
    if (kind == FailureKind::chunk_dependent)
      return {cause::kChunkDependent,
              "a token's tiles, splits or arithmetic depend on the others in its call"};
    if (const std::optional<Case> finite = with_finite_values(smallest);
        finite && (kind == FailureKind::out_of_range || rerunner_.passes(*finite)))
      return {cause::kNonFiniteValues, "the kernel relies on its values being finite"};
    if (std::optional<Diagnosis> found = vary_placement(smallest, rerunner_)) return *found;

    const std::optional<JudgedCase> single = as_single_call(smallest);
    if (!single) {
      if (smallest.verdict.call != WhichCall::repeat) return {};
      return {cause::kUnrepeatable, "a second call on the same case gives another output, and a wrong one"};
    }
    if (std::optional<Diagnosis> found = omitted_outputs(*single, failure_.other_case, rerunner_))
      return *found;
    const Refilled refilled = refill_unused(*single, rerunner_, /*locate=*/true);
    if (!refilled.failed) return refilled.dependence.value_or(Diagnosis{});

    failures_.push_back(*refilled.failed);
    auto [ranked, is_circumstantial] = best_explanation();

    // What an experiment has shown outweighs what wrong rows merely have in common.
    if (!ranked.cause.empty() && !(is_circumstantial && refilled.dependence)) return ranked;
    if (refilled.dependence) return *refilled.dependence;
    if (!rerunner_.has_kernel() && kind == FailureKind::not_finite) {
      if (const std::string places = unused_nans(smallest.c, rerunner_); !places.empty()) {
        ranked.unsure = fmt::format("unused memory may be read: it holds NaN at {}{}{}", places,
                                    ranked.unsure.empty() ? "" : "; ", ranked.unsure);
      }
    }
    return cause_of_kind(*refilled.failed).value_or(ranked);
  }

  struct Explanation {
    Diagnosis diagnosis;
    bool is_circumstantial = false;
  };

  // A hypothesis that fits as it stands says most. Next comes a pattern that gives the wrong elements, then a
  // hypothesis that was fitted to them, and last any other pattern.
  Explanation best_explanation() {
    CauseRanking ranking;
    for (size_t n = 0; n < 2 || ranking.wants_more(); ++n) {
      if (n == 1 && !failure_.unshrunk && !ranking.wants_more()) break;
      const JudgedCase* failed = nth_failure(n);
      if (failed == nullptr) break;
      add_failure(*failed, ranking);
    }
    Diagnosis ranked = is_from_file() ? ranking.result_of_file() : ranking.result();
    if (ranking.is_settled()) return {ranked};

    PatternSearch search = search_patterns(0);
    if (search.rules_out(ranked.cause)) ranked = {};
    // Shrinking may leave too little of a pattern to know it by, as in a row with one key.
    if (search.result().cause.empty() && ranked.cause.empty() && has_unshrunk_) {
      if (PatternSearch larger = search_patterns(1); !larger.result().cause.empty())
        search = std::move(larger);
    }
    const Diagnosis found = search.result();
    // To a probe, a row that lands in another's place, or overwrites its own state, seems to have read other
    // keys.
    if (search.gives_output() && !contains({cause::kMisplacedOutput, cause::kAliasing}, ranked.cause))
      return {found};
    const bool stands =
        !ranked.cause.empty() || ranking.may_be_rounding() || (found.cause.empty() && !ranked.unsure.empty());
    return stands ? Explanation{ranked, ranking.is_circumstantial()} : Explanation{found, true};
  }

  bool is_from_file() const { return failure_.other_case == nullptr; }

  std::optional<Case> with_finite_values(const JudgedCase& failed) const {
    if (!rerunner_.contract().indices_in_range) return std::nullopt;
    return rerunner_.operation().with_finite_values(failed.c);
  }

  // The failure may have come in an extra call, whose outputs are not recorded. No hypothesis holds of NaN.
  std::optional<JudgedCase> as_single_call(const JudgedCase& failed) const {
    const std::optional<Case> finite = with_finite_values(failed);
    if (failed.verdict.call == WhichCall::main && !finite) return failed;
    if (failed.verdict.call == WhichCall::repeat) return std::nullopt;
    std::optional<JudgedCase> alone = rerunner_.run(finite ? *finite : *failed.verdict.part);
    return alone && alone->verdict.failed() ? alone : std::nullopt;
  }

  std::optional<JudgedCase> without_poison(const std::optional<JudgedCase>& ran) const {
    const std::optional<JudgedCase> single =
        ran && ran->verdict.failed() ? as_single_call(*ran) : std::nullopt;
    return single ? refill_unused(*single, rerunner_, /*locate=*/false).failed : std::nullopt;
  }

  // The shrunk case, the case as generated, and then other failures of the run. Null if there are no more.
  const JudgedCase* nth_failure(size_t n) {
    while (n >= failures_.size() && next_case_ < kOtherCases && !rerunner_.is_out_of_time()) {
      const int64_t index = next_case_++;
      if (index >= 0 && is_from_file()) break;
      std::optional<JudgedCase> failed =
          without_poison(index < 0 ? failure_.unshrunk : rerunner_.run(failure_.other_case(index)));
      if (failed && has_wrong_output(*failed)) failures_.push_back(std::move(*failed));
      if (index < 0) has_unshrunk_ = failures_.size() > 1;
    }
    return n < failures_.size() ? &failures_[n] : nullptr;
  }

  PatternSearch search_patterns(size_t first) {
    PatternSearch search(first == 0 ? "" : "before shrinking, ");
    if (!has_wrong_output(failures_[0]) || failures_[0].verdict.method == Method::by_distribution)
      return search;
    for (size_t n = first; n == first || (n < kMostSearched && search.wants_more()); ++n) {
      const JudgedCase* failed = nth_failure(n);
      if (failed == nullptr) break;
      search.add(*failed, rerunner_);
    }
    if (first == 0 && search.lacks_second_case()) {
      const std::optional<JudgedCase> previous = without_poison(failure_.previous);
      if (previous && has_wrong_output(*previous)) search.add(*previous, rerunner_);
    }
    return search;
  }

  // A case that the time limit cuts short refutes nothing, and so counts only if it is the first.
  void add_failure(const JudgedCase& failed, CauseRanking& ranking) const {
    const FailureKind kind = failed.verdict.kind;
    if (!has_wrong_output(failed)) return;
    if (kind == FailureKind::not_finite && ranking.may_be_rounding()) return;  // 16 bits overflow too
    HypothesisTester tester(failed, rerunner_, ranking.fits().empty() ? nullptr : &ranking.fits());
    if (rerunner_.operation().hypotheses != nullptr) rerunner_.operation().hypotheses(tester);
    argument_hypotheses(tester);
    convention_hypotheses(tester);
    rounding_hypotheses(tester);
    if (rerunner_.is_out_of_time() && ranking.cases() > 0) return;
    ranking.add(is_from_file() ? credible_alone(tester.fits(), failed.verdict) : tester.fits());
  }

  const Failure& failure_;
  Rerunner rerunner_;
  std::deque<JudgedCase> failures_;  // found so far, with ordinary values in place of the poison
  int64_t next_case_ = -1;           // of the run; -1 stands for the case as generated
  bool has_unshrunk_ = false;        // as the second of `failures_`
};

}  // namespace

Diagnosis diagnose(const Failure& failure, const Contract& contract, const KernelFn& kernel, Seconds time) {
  try {
    return Diagnoser(failure, contract, kernel, time).diagnosis();
  } catch (const Interrupted&) {
    throw;
  } catch (const std::exception& error) {
    return {.unsure = fmt::format("the diagnosis broke off: {}", error.what())};
  }
}

Diagnosis diagnose(const CaseCheck& check, const Verdict& verdict, const KernelFn& kernel) {
  if (!verdict.failed()) return {};
  return diagnose({{check.record(), verdict, check.placement()}}, check.contract(), kernel, kDiagnosisTime);
}

}  // namespace attncheck
