#include "harness/diagnosis/diagnose.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "harness/diagnosis/ballot.h"
#include "harness/diagnosis/experiments.h"
#include "harness/diagnosis/hypotheses.h"
#include "harness/error_map.h"

namespace attncheck {
namespace {

constexpr int64_t kOtherCases = 60;  // run at most, in search of more failures

// The fits that count where there is no other failure to refute them.
std::vector<Fit> credible_alone(std::vector<Fit> fits, const Verdict& verdict) {
  constexpr double kBeyondRounding = 1000;  // times the bound; the loosest contracts excuse even such errors
  constexpr double kNearBound = 1.25;       // where a fitted factor can mimic biased rounding
  if (verdict.share > kBeyondRounding)
    std::erase_if(fits, [](const Fit& fit) { return fit.evidence == Evidence::looser; });
  for (Fit& fit : fits) {
    if (fit.evidence == Evidence::fitted && verdict.fault == Fault::wrong && verdict.share < kNearBound)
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
std::optional<Diagnosis> cause_of_kind(const Witness& failed) {
  const Verdict& verdict = failed.verdict;
  const auto says = [&](const char* words) { return verdict.detail.find(words) != std::string::npos; };
  if (verdict.fault == Fault::unwritten) {
    const std::string where = verdict.map && verdict.map->cells.size() > 1 ? verdict.map->text() : "";
    return Diagnosis{cause::kUnwritten,
                     "part of an output is never written" + (where.empty() ? "" : ": " + where)};
  }
  if (verdict.fault == Fault::memory)
    return Diagnosis{cause::kOverrun, "the kernel writes outside its outputs"};
  if ((verdict.fault == Fault::crash && says("signal 11")) ||
      (verdict.fault == Fault::error && (says("out of bounds") || says("illegal memory access"))))
    return Diagnosis{cause::kOverrun,
                     "an invalid memory access, perhaps outside a tensor or through a null pointer"};
  return std::nullopt;
}

class Investigation {
 public:
  Investigation(const Failure& failure, const Examiner& examine, Seconds time)
      : failure_(failure), lab_(failure.smallest.c, examine, time) {}

  Diagnosis diagnosis() {
    Diagnosis found = find_cause();
    if (found.cause.empty()) {
      if (found.pattern.empty()) found.pattern = "no known cause fits";
      if (lab_.is_out_of_time()) found.pattern += ", but the time ran out";
      if (const std::string pattern = pattern_of(failure_); !pattern.empty()) found.pattern += "; " + pattern;
    } else if (lab_.is_out_of_time()) {
      found.likely += " (the time ran out, so other causes may fit too)";
    }
    if (found.vanishes.empty() && failure_.smallest.verdict.fault != Fault::hang)
      found.vanishes =
          join(failure_.passes ? *failure_.passes : needed_arguments(failure_.smallest, lab_), ", or ");
    return found;
  }

 private:
  Diagnosis find_cause() {
    const Witness& smallest = failure_.smallest;
    const Fault fault = smallest.verdict.fault;
    if (fault == Fault::hang) return {.pattern = "a hang is not looked into"};
    if (fault == Fault::unrepeatable)
      return {cause::kUnrepeatable, "the result depends on timing, as with atomics, or on an earlier call"};
    if (fault == Fault::batch_dependent)
      return {cause::kBatchDependent, "how a request is split or tiled depends on the rest of its batch"};
    if (std::optional<Diagnosis> found = vary_placement(smallest, lab_)) return *found;

    const std::optional<Witness> single = as_single_call(smallest);
    if (!single) {
      if (Placement::parse(smallest.c.placement).calls != Calls::twice) return {};
      return {cause::kUnrepeatable, "a second call on the same case gives another output, and a wrong one"};
    }
    const Refilled refilled = refill_unused(*single, lab_, /*locate=*/true);
    if (!refilled.failed) return refilled.dependence.value_or(Diagnosis{});

    Ballot ballot;
    hear(*refilled.failed, ballot);
    if (failure_.unshrunk) hear_refilled(*failure_.unshrunk, ballot);
    for (int64_t n = 0;
         failure_.other_case && n < kOtherCases && ballot.wants_more() && !lab_.is_out_of_time(); ++n) {
      const std::optional<Witness> other = lab_.run(failure_.other_case(n));
      if (other && other->verdict.failed()) hear_refilled(*other, ballot);
    }

    // What an experiment has shown outweighs what wrong rows merely have in common.
    Diagnosis voted = is_from_file() ? ballot.result_of_file() : ballot.result();
    if (!voted.cause.empty() && !(ballot.is_circumstantial() && refilled.dependence)) return voted;
    if (refilled.dependence) return *refilled.dependence;
    if (!lab_.has_kernel() && fault == Fault::not_finite) {
      if (const std::string places = unused_nans(smallest.c, lab_); !places.empty()) {
        voted.pattern = fmt::format("unused memory may be read: it holds NaN at {}{}{}", places,
                                    voted.pattern.empty() ? "" : "; ", voted.pattern);
      }
    }
    return cause_of_kind(*refilled.failed).value_or(voted);
  }

  bool is_from_file() const { return failure_.other_case == nullptr; }

  // The failure may have come in an extra call, whose outputs are not recorded.
  std::optional<Witness> as_single_call(const Witness& failed) const {
    const Placement placement = Placement::parse(failed.c.placement);
    const bool is_extra =
        failed.verdict.detail.ends_with("in a second call") || failed.verdict.detail.ends_with("run alone");
    if (!is_extra) return failed;
    if (placement.calls != Calls::alone) return std::nullopt;
    std::optional<Witness> alone = lab_.run(lab_.operation().isolate(failed.c, placement.seed)->alone);
    return alone && alone->verdict.failed() ? alone : std::nullopt;
  }

  void hear_refilled(const Witness& failed, Ballot& ballot) const {
    if (const std::optional<Witness> single = as_single_call(failed)) {
      if (const Refilled refilled = refill_unused(*single, lab_, /*locate=*/false); refilled.failed)
        hear(*refilled.failed, ballot);
    }
  }

  // A case that the time limit cuts short refutes nothing, and so is heard only if it is the first.
  void hear(const Witness& failed, Ballot& ballot) const {
    const Fault fault = failed.verdict.fault;
    if (fault != Fault::wrong && fault != Fault::not_finite && fault != Fault::unwritten) return;
    Inquiry inquiry(failed, lab_, ballot.fits().empty() ? nullptr : &ballot.fits());
    if (lab_.operation().hypotheses != nullptr) lab_.operation().hypotheses(inquiry);
    argument_hypotheses(inquiry);
    contract_hypotheses(inquiry);
    if (lab_.is_out_of_time() && ballot.cases() > 0) return;
    ballot.add(is_from_file() ? credible_alone(inquiry.fits(), failed.verdict) : inquiry.fits());
  }

  const Failure& failure_;
  Lab lab_;
};

}  // namespace

Diagnosis diagnose(const Failure& failure, const Examiner& examine, Seconds time) {
  try {
    return Investigation(failure, examine, time).diagnosis();
  } catch (const std::exception& error) {
    return {.pattern = fmt::format("the diagnosis broke off: {}", error.what())};
  }
}

Diagnosis diagnose(const Case& record, const Verdict& verdict, const Examiner& examine) {
  return verdict.failed() ? diagnose({{record, verdict}}, examine, kDiagnosisTime) : Diagnosis{};
}

}  // namespace attncheck
