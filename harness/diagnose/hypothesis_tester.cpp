#include "harness/diagnose/hypothesis_tester.h"

#include <algorithm>

#include "core/error.h"

namespace attncheck {

Strength strength_of(const Verdict& without, const Verdict& with) {
  if (with.outcome != Outcome::pass) return Strength::slight;
  const bool is_exact = without.share == 0;
  const bool explains = is_exact || without.share > 3 || with.rms_error < without.rms_error / 2;
  if (!explains) return Strength::slight;
  return with.magnitude > 0 ? Strength::strong : Strength::fair;  // zeros and integers agree more easily
}

bool HypothesisTester::wants(cause::Name cause) const {
  const auto has_cause = [&](const Fit& fit) { return std::string_view(fit.cause) == cause; };
  return (earlier_ == nullptr || std::ranges::any_of(*earlier_, has_cause)) && !rerunner_.is_out_of_time();
}

bool HypothesisTester::wants_claim(const std::string& claim) const {
  return (earlier_ == nullptr || std::ranges::count(*earlier_, claim, &Fit::claim) > 0) &&
         !rerunner_.is_out_of_time();
}

// A rounding is costly to try, so only those are tried that fit the earlier cases. If something better fits
// this one, they must have evidence too.
bool HypothesisTester::wants(const Hypothesis& hypothesis) const {
  if (hypothesis.evidence != Evidence::rounding || earlier_ == nullptr) return wants(hypothesis.cause);
  const auto is_better = [](const Fit& fit) {
    return fit.evidence == Evidence::exact && fit.strength == Strength::strong;
  };
  const bool is_outranked = std::ranges::any_of(fits_, is_better);
  const auto is_open = [&](const Fit& fit) {
    return fit.claim == hypothesis.claim && (fit.bits > 0 || !is_outranked);
  };
  return std::ranges::any_of(*earlier_, is_open) && wants(hypothesis.cause);
}

std::optional<Verdict> HypothesisTester::verdict_if(
    const std::function<void(Case&, Contract&)>& change) const {
  Case other = c();
  Contract terms = contract();
  try {
    change(other, terms);
    const std::vector<Output> outputs = rerunner_.operation().validate(other, terms).outputs;
    for (const Output& output : outputs) {
      const auto given = other.actual.find(output.name);
      if (given != other.actual.end() && is_fp8(output.dtype) && is_fp8(given->second.dtype))
        given->second.dtype = output.dtype;
    }
    expect_outputs(other.actual, outputs);
    Verdict under = rerunner_.operation().judge(other, terms, other.actual);
    if (under.failed()) return std::nullopt;
    return under;
  } catch (const BadInput&) {
    return std::nullopt;
  }
}

bool HypothesisTester::admits_right_outputs(const std::function<void(Case&, Contract&)>& change) const {
  const auto with_right_outputs = [&](Case& other, Contract& terms) {
    for (const auto& [name, right] : rerunner_.operation().reference(other)) {
      const auto given = other.actual.find(name);
      if (given == other.actual.end() || given->second.shape != right.shape) continue;
      const Tensor flat = right.reshaped({right.numel()});
      given->second = right.dtype == given->second.dtype
                          ? right
                          : mapped(given->second, [&](double /*x*/, int64_t i) { return flat.real(i); });
    }
    change(other, terms);
  };
  return verdict_if(with_right_outputs).has_value();
}

void HypothesisTester::as_if(const Hypothesis& hypothesis,
                             const std::function<void(Case&, Contract&)>& change) {
  if (!wants(hypothesis)) return;
  if (const std::optional<Verdict> under = verdict_if(change))
    accept(hypothesis, strength_of(verdict(), *under));
}

void HypothesisTester::as_if_input(const Hypothesis& hypothesis, const std::string& name,
                                   const std::function<double(double, int64_t)>& change) {
  if (!c().inputs.contains(name) || !wants(hypothesis)) return;
  const auto misread = [&](Case& other, Contract& /*terms*/) {
    other.inputs[name] = mapped(other.inputs[name], change);
  };
  const std::optional<Verdict> under = verdict_if(misread);
  if (!under) return;
  const bool is_vacuous = under->magnitude == 0 && admits_right_outputs(misread);
  accept(hypothesis, is_vacuous ? Strength::slight : strength_of(verdict(), *under));
}

void HypothesisTester::as_if_param(const Hypothesis& hypothesis, const std::string& name,
                                   const Value& value) {
  as_if(hypothesis, [&](Case& other, Contract& /*terms*/) { other.params[name] = value; });
}

}  // namespace attncheck
