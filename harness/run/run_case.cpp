#include "harness/run/run_case.h"

#include <rapidcheck.h>

#include <algorithm>
#include <chrono>
#include <optional>
#include <utility>
#include <vector>

#include "harness/diagnose/diagnose.h"
#include "harness/locate/locate.h"
#include "harness/mutate/mutant.h"
#include "harness/run/boundaries.h"

namespace attncheck {
namespace {

struct CheckedSpec {
  JudgedCase judged;
  std::string summary;
  SettingValues setting_values;
  bool is_empty = false;
  std::string fault_line;  // of an emulated kernel
};

CheckedSpec check_spec(const CaseSource& source, const AnySpec& spec, const KernelFn& kernel) {
  CaseCheck check(source.build(spec), source.contract);
  SettingValues values = check.setting_values();
  values.insert(values.end(), spec.setting_values.begin(), spec.setting_values.end());
  EmulatedWork work;
  check.run(recording_work(kernel, work));
  return {judged_case(check), check.summary(), std::move(values), check.is_empty(), line_of_fault(work)};
}

struct Shrunk {
  CheckedSpec smallest;
  int64_t steps = 0;
  std::optional<JudgedCase> unshrunk;  // if there was a step
  std::optional<JudgedCase> previous;  // if there were more: the case before the last
  std::vector<SettingValues> passing;  // cases one step simpler than the smallest
  AnySpec spec;                        // of the smallest
};

// An error far above its bound, and one just above it, are likely to come from two different faults.
bool fades(const Verdict& before, const Verdict& after) {
  constexpr double kGross = 100;
  constexpr double kSlight = 3;
  return before.kind == FailureKind::wrong && before.share > kGross && after.share > 0 &&
         after.share < kSlight;
}

// Takes the first simpler case that fails in the same way, until none does or the time is up. A fault never
// shrinks into a refusal, or into a fault at another line, which would hide it.
Shrunk shrink(const CaseSource& source, const rc::Shrinkable<AnySpec>& spec, CheckedSpec failed,
              const KernelFn& kernel, Seconds time, const std::function<void(const Shrunk&)>& on_step) {
  const auto deadline = std::chrono::steady_clock::now() + time;
  const FailureKind kind = failed.judged.verdict.kind;
  Shrunk shrunk{.smallest = std::move(failed), .spec = spec.value()};
  rc::Seq<rc::Shrinkable<AnySpec>> candidates = spec.shrinks();
  while (std::chrono::steady_clock::now() < deadline) {
    const auto candidate = candidates.next();
    if (!candidate) break;
    CheckedSpec tried = check_spec(source, candidate->value(), kernel);
    if (tried.judged.verdict.outcome == Outcome::pass) {
      if (!tried.is_empty) shrunk.passing.push_back(std::move(tried.setting_values));
    } else if (tried.judged.verdict.kind == kind && tried.fault_line == shrunk.smallest.fault_line &&
               !fades(shrunk.smallest.judged.verdict, tried.judged.verdict) &&
               (!tried.judged.verdict.refusal || shrunk.smallest.judged.verdict.refusal)) {
      (shrunk.steps++ == 0 ? shrunk.unshrunk : shrunk.previous) = std::move(shrunk.smallest.judged);
      shrunk.smallest = std::move(tried);
      shrunk.spec = candidate->value();
      shrunk.passing.clear();
      on_step(shrunk);
      candidates = candidate->shrinks();
    }
  }
  return shrunk;
}

// Other kinds of failure come and go by chance, or cost a new process each time.
bool has_boundaries(FailureKind kind) {
  return kind == FailureKind::wrong || kind == FailureKind::not_finite || kind == FailureKind::unwritten ||
         kind == FailureKind::memory;
}

// The cases after `index` serve to confirm or refute a cause.
Diagnosis diagnose_shrunk(const CaseSource& source, int64_t index, const Shrunk& shrunk,
                          const KernelFn& kernel, Seconds time) {
  const auto deadline = std::chrono::steady_clock::now() + time;
  const SettingValues& failing = shrunk.smallest.setting_values;
  const std::vector<PassingChange> passing = passing_neighbours(source.allowed, failing, shrunk.passing);
  Names passes;
  for (const PassingChange& change : passing) passes.push_back(change.text);
  const Failure failure{shrunk.smallest.judged, shrunk.unshrunk,
                        [&](int64_t n) { return source.generate(index + 1 + n); }, passes, shrunk.previous};
  Diagnosis diagnosis = diagnose(failure, source.contract, kernel, time);

  // An experiment that makes the case pass has shown the trigger already.
  const FailureKind kind = shrunk.smallest.judged.verdict.kind;
  if (diagnosis.passes == join(passes, ", or ") && has_boundaries(kind)) {
    const Seconds left = deadline - std::chrono::steady_clock::now();
    diagnosis.when = failure_boundaries(source, failing, passing, kernel, std::min(left, time / 4));
  }
  return diagnosis;
}

std::vector<SuspectLine> locate_shrunk(const CaseSource& source, int64_t index, const Shrunk& shrunk,
                                       const KernelFn& kernel, Seconds time) {
  const std::vector<AnySpec> simpler = shrunk.spec.shrinks();
  const RelatedCases related{[&](int64_t n) {
                               return n < std::ssize(simpler) ? std::optional(source.build(simpler[n]))
                                                              : std::nullopt;
                             },
                             [&](int64_t n) { return source.generate(index + n); }};
  return locate(shrunk.smallest.judged.c, related, source.contract, kernel, time);
}

}  // namespace

std::vector<SuspectLine> shrink_and_locate(const CaseSource& source, int64_t index, const KernelFn& kernel,
                                           Seconds time) {
  const rc::Shrinkable<AnySpec> spec = source.draw(index);
  const Shrunk shrunk = shrink(source, spec, check_spec(source, spec.value(), kernel), kernel, time,
                               [](const Shrunk& /*so_far*/) {});
  return locate_shrunk(source, index, shrunk, kernel, time);
}

CaseResult run_case(const CaseSource& source, int64_t index, const KernelFn& kernel,
                    const ShrinkTime& shrink_time, const OnFailure& on_failure) {
  return run_spec(source, source.draw(index), index, kernel, shrink_time, on_failure);
}

CaseResult run_spec(const CaseSource& source, const rc::Shrinkable<AnySpec>& spec, int64_t index,
                    const KernelFn& kernel, const ShrinkTime& shrink_time, const OnFailure& on_failure,
                    const WantsLines& wants_lines) {
  CheckedSpec checked = check_spec(source, spec.value(), kernel);
  CaseResult result{checked.judged.verdict, checked.summary, checked.setting_values,
                    source.allowed.features_of(checked.setting_values), checked.is_empty};
  if (!result.verdict.failed()) return result;

  const auto take_smallest = [&](const Shrunk& so_far) {
    result.smallest = so_far.smallest.judged.c;
    result.smallest_verdict = so_far.smallest.judged.verdict;
    result.smallest_summary = so_far.smallest.summary;
    result.shrink_steps = so_far.steps;
    if (on_failure) on_failure(result);
  };
  take_smallest({checked});
  const Seconds time = shrink_time(result);
  const Shrunk shrunk = shrink(source, spec, std::move(checked), kernel, time, take_smallest);
  if (time > Seconds(0)) result.diagnosis = diagnose_shrunk(source, index, shrunk, kernel, time);
  if (time > Seconds(0) && wants_lines && wants_lines(result))
    result.diagnosis.where = locate_shrunk(source, index, shrunk, kernel, time);
  return result;
}

CaseResult run_case(const CaseSource& source, int64_t index, const KernelFn& kernel, Seconds shrink_time) {
  return run_case(source, index, kernel, [&](const CaseResult& /*failed*/) { return shrink_time; });
}

}  // namespace attncheck
