#include "harness/run/mutant_tester.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <map>

namespace attncheck {
namespace {

constexpr int64_t kCasesAlone = 12;

// As torch.testing.assert_close, but a NaN equals a NaN, and integers must be equal.
Verdict compare_outputs(const Tensors& usual, const Tensors& outputs, const Allclose& allclose) {
  for (const auto& [name, tensor] : usual) {
    if (!allclose.outputs.empty() && !contains(allclose.outputs, name)) continue;
    if (outputs.at(name).shape != tensor.shape)
      return Verdict::failure(FailureKind::wrong, name + " has another shape");
    const Tensor expected = tensor.reshaped({tensor.numel()});
    const Tensor actual = outputs.at(name).reshaped({tensor.numel()});
    for (int64_t i = first_difference(expected, actual); i >= 0 && i < expected.numel(); ++i) {
      const double wanted = expected.real(i);
      const double found = actual.real(i);
      const double allowed = is_real(tensor.dtype) && std::isfinite(wanted)
                                 ? allclose.atol + allclose.rtol * std::abs(wanted)
                                 : 0;
      if (wanted == found || std::abs(found - wanted) <= allowed || (std::isnan(wanted) && std::isnan(found)))
        continue;
      return Verdict::failure(FailureKind::wrong,
                              fmt::format("{}{} is {:.5g}, and was {:.5g}", name,
                                          to_string(unravel(i, tensor.shape)), found, wanted));
    }
  }
  return {};
}

}  // namespace

MutantTester::MutantTester(const std::vector<Mutant>& mutants, std::vector<MutantRecord>& records,
                           const KernelFn& kernel, SiteCache& sites, std::optional<Allclose> allclose)
    : mutants_(mutants), records_(records), kernel_(kernel), sites_(sites), allclose_(std::move(allclose)) {
  std::map<uint64_t, int64_t> at_site;  // two changes of one instruction cannot run together
  for (const Mutant& mutant : mutants) {
    groups_.push_back(at_site[mutant.target]++);
    group_count_ = std::max(group_count_, groups_.back() + 1);
  }
}

void MutantTester::test(int64_t index, const EmulatedWork& work,
                        const std::function<CaseCheck()>& make_case) {
  std::vector<size_t> alone;
  std::map<int64_t, std::vector<size_t>> together;
  for (size_t i = 0; i < mutants_.size(); ++i) {
    MutantRecord& record = records_[i];
    if (record.fate == Fate::caught || record.fate == Fate::invalid ||
        !mutants_[i].is_reached(work.coverage, sites_))
      continue;
    record.fate = Fate::survived;
    (++record.cases <= kCasesAlone ? alone : together[groups_[i]]).push_back(i);
  }
  if (alone.empty() && together.empty()) return;
  Current current{index, &work, make_case()};
  for (const size_t mutant : alone) test_alone(mutant, current);
  for (const auto& [number, group] : together) test_together(group, current);
}

MutantTester::Result MutantTester::run(Group group, const Current& current) const {
  std::vector<Mutant> chosen;
  for (const size_t mutant : group) chosen.push_back(mutants_[mutant]);
  Result result;
  const KernelFn kernel = recording_work(mutated(kernel_, std::move(chosen), sites_, current.work->coverage,
                                                 mutant_budget(steps_of(*current.work))),
                                         result.work);
  CaseCheck check = current.check;
  result.verdict = check.run([&](const Call& call) {
    CallResult called = kernel(call);
    if (allclose_ && called.verdict.kind == FailureKind::race) called.verdict = {};  // a card reports none
    return called;
  });
  const Case& c = check.record();
  if (!c.actual.empty())
    result.outputs = check.contract().operation->defined_outputs(c, check.contract(), c.actual);
  return result;
}

const Tensors& MutantTester::usual_outputs(Current& current) const {
  if (!current.outputs) current.outputs = run({}, current).outputs;
  return *current.outputs;
}

MutantTester::Result MutantTester::judged_run(Group group, Current& current) const {
  if (allclose_) usual_outputs(current);
  Result result = run(group, current);
  if (allclose_ && !result.outputs.empty())
    result.verdict = compare_outputs(usual_outputs(current), result.outputs, *allclose_);
  return result;
}

// Returns whether all survived.
bool MutantTester::test_together(Group group, Current& current) {
  if (group.size() == 1) return test_alone(group[0], current);
  const Result result = judged_run(group, current);
  const auto has_run =
      [&](size_t mutant) {  // another may have cut it off. A removed instruction leaves no mark
        return mutants_[mutant].change.text.empty() ||
               mutants_[mutant].is_reached(result.work.coverage, sites_);
      };
  const bool has_passed = result.verdict.outcome == Outcome::pass || result.verdict.outcome == Outcome::weak;
  if (has_passed && std::ranges::all_of(group, has_run)) return true;

  const Group second = group.subspan(group.size() / 2);
  const bool first_survived = test_together(group.first(group.size() / 2), current);
  if (!test_together(second, current) || !first_survived) return false;
  for (const size_t mutant : second)
    groups_[mutant] = group_count_;  // as with two barriers of which one will do
  ++group_count_;
  return false;
}

bool MutantTester::test_alone(size_t mutant, Current& current) {
  MutantRecord& record = records_[mutant];
  const bool is_compared = !record.changes_bits && record.cases <= kCasesAlone;
  if (is_compared) usual_outputs(current);
  Result result = judged_run({&mutant, 1}, current);
  if (record.cases == 1 && !result.verdict.failed())
    result = judged_run({&mutant, 1}, current);  // it may spoil only its next call
  if (result.verdict.failed()) result = confirming_run(mutant, current);
  if (result.verdict.failed() || result.verdict.cannot_emulate) {
    record.fate = result.verdict.failed() ? Fate::caught : Fate::invalid;
    record.caught_by = current.index;
    record.verdict = result.verdict;
    return false;
  }
  if (is_compared && !result.outputs.empty())
    record.changes_bits = compare_outputs(usual_outputs(current), result.outputs, {}).failed();
  return true;
}

// The failure may have been chance, or the work of an earlier mutant that spoiled what the launcher keeps
// between calls. And if this mutant spoils that, only its second call fails.
MutantTester::Result MutantTester::confirming_run(size_t mutant, Current& current) const {
  restart_if_spoiled(current);
  if (allclose_) current.outputs.reset();
  Result result = judged_run({&mutant, 1}, current);
  if (!result.verdict.failed()) result = judged_run({&mutant, 1}, current);
  restart_if_spoiled(current);
  return result;
}

// An ordinary call gets a new worker.
void MutantTester::restart_if_spoiled(const Current& current) const {
  if (run({}, current).verdict.failed()) CaseCheck(current.check).run(kernel_);
}

}  // namespace attncheck
