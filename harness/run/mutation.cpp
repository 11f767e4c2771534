#include "harness/run/mutation.h"

#include <algorithm>
#include <map>

#include "core/error.h"
#include "harness/backend/backend.h"
#include "harness/mutate/sample.h"
#include "harness/ops/registry.h"
#include "harness/run/golden.h"
#include "harness/run/mutant_tester.h"

namespace attncheck {
namespace {

// The cases of one operation.
struct MutationCases {
  Contract contract;
  int64_t count = 0;
  std::function<Case(int64_t index)> at;
  std::optional<CaseSource> source;  // unless they are files
};

std::vector<MutationCases> generated_cases(const RunOptions& options, Backend& backend) {
  if (options.ops.empty() && !backend.names_its_operations())
    reject("{} does not say what it computes: give --op, or mark it with @attncheck.kernel", options.backend);
  std::vector<MutationCases> all;
  const ContractOf contract_of = [&](const std::string& op) { return backend.contract(op); };
  for (const CaseSource& source : select_operations(options, contract_of).sources)
    all.push_back(
        {source.contract, options.cases, [source](int64_t index) { return source.generate(index); }, source});
  return all;
}

std::vector<MutationCases> saved_cases(const MutationOptions& options, Backend& backend) {
  std::map<std::string, std::vector<std::filesystem::path>> by_operation;
  for (const std::filesystem::path& given : options.files) {
    for (const std::filesystem::path& path : find_cases(given))
      by_operation[load_case(path).op].push_back(path);
  }
  std::vector<MutationCases> all;
  for (const auto& [op, paths] : by_operation) {
    const std::optional<std::string> own = backend.contract(op);
    if (!own) reject("{}: the backend does not have {}", paths[0].string(), op);
    const Contract contract =
        operation_named(op).contract(options.run.contract.empty() ? *own : options.run.contract);
    all.push_back({contract, std::ssize(paths), [paths, contract](int64_t index) {
                     Case c = load_case(paths[index]);
                     in_context(paths[index].string(), [&] { contract.operation->validate(c, contract); });
                     return c;
                   }});
  }
  return all;
}

MutantRecord record_of(const Mutant& mutant) {
  const KernelListing& listing = mutant.sites->listing();
  const int32_t place = listing.statements[mutant.statement].place;
  return {mutant.id(),
          listing.name,
          mutant.line(),
          listing.file_of(place),
          listing.places[place].line,
          std::string(listing.text_of(mutant.statement)),
          mutant.change};
}

class MutationRun {
 public:
  MutationRun(const MutationOptions& options, const MutationCases& cases, const KernelFn& kernel,
              const MutationObserver& observer)
      : options_(options),
        cases_(cases),
        kernel_(kernel),
        observer_(observer),
        report_{cases.contract.operation->name, cases.count} {}

  MutationReport run() {
    run_as_compiled();
    const std::vector<Mutant> mutants = chosen_mutants();
    for (const Mutant& mutant : mutants) report_.mutants.push_back(record_of(mutant));
    std::optional<Allclose> allclose;
    if (options_.rtol && options_.atol) allclose = {*options_.rtol, *options_.atol, options_.compared};
    MutantTester tester(mutants, report_.mutants, kernel_, sites_, allclose);
    for (const auto& [index, work] : usable_) {
      observer_.progress(fmt::format("{}: case {} of {}, {} of {} mutants caught", report_.op, index + 1,
                                     cases_.count, report_.count(Fate::caught), mutants.size()));
      tester.test(index, work, [&] { return CaseCheck(cases_.at(index), cases_.contract); });
    }
    for (size_t i = 0; i < mutants.size(); ++i) search_for(mutants[i], report_.mutants[i]);
    return std::move(report_);
  }

 private:
  void run_as_compiled() {
    for (int64_t index = 0; index < cases_.count; ++index) {
      observer_.progress(fmt::format("{}: case {} of {}, as compiled", report_.op, index + 1, cases_.count));
      EmulatedWork work;
      CaseCheck check(cases_.at(index), cases_.contract);
      for (const std::string& name : options_.compared) expect_output(name, check);
      const Verdict& verdict = check.run(recording_work(kernel_, work));
      if (verdict.cannot_emulate) throw CannotEmulate(verdict.detail);
      if (verdict.failed() || verdict.outcome == Outcome::skip) continue;
      for (const KernelCoverage& kernel : work.coverage) add_coverage(launched_, kernel);
      usable_[index] = std::move(work);
    }
    report_.usable_cases = std::ssize(usable_);
  }

  static void expect_output(const std::string& name, const CaseCheck& check) {
    Names known = check.contract().operation->schema.optional_outputs;
    for (const Output& output : check.info().outputs) known.push_back(output.name);
    expect_known("output", name, known);
  }

  std::vector<Mutant> chosen_mutants() {
    std::vector<Mutant> all = all_mutants(launched_, sites_);
    report_.possible = std::ssize(all);
    if (options_.ids.empty()) return sample_of(std::move(all), options_.mutants, options_.run.seed);
    std::vector<Mutant> named;
    for (const uint32_t id : options_.ids) {
      const auto found = std::ranges::find(all, id, &Mutant::id);
      if (found == all.end()) report_.absent.push_back(id);
      if (found != all.end() && std::ranges::count(named, id, &Mutant::id) == 0) named.push_back(*found);
    }
    return named;
  }

  // As a run would for a bug, knowing nothing of the mutant.
  void search_for(const Mutant& mutant, MutantRecord& record) {
    if (record.fate != Fate::caught || !cases_.source || !options_.locate_time) return;
    observer_.progress(fmt::format("{}: searching for mutant {:08x}", report_.op, record.id));
    int64_t most_steps = 0;
    for (const auto& [index, work] : usable_) most_steps = std::max(most_steps, steps_of(work));
    const KernelFn faulty = mutated(kernel_, {mutant}, sites_, {}, mutant_budget(most_steps));
    record.where = shrink_and_locate(*cases_.source, record.caught_by, faulty, *options_.locate_time);
  }

  const MutationOptions& options_;
  const MutationCases& cases_;
  const KernelFn& kernel_;
  const MutationObserver& observer_;
  MutationReport report_;
  SiteCache sites_;
  std::map<int64_t, EmulatedWork> usable_;  // by the case's index
  std::vector<KernelCoverage> launched_;
};

}  // namespace

int64_t MutantRecord::rank() const {
  if (!where) return 0;
  const auto found = std::ranges::find(*where, line, &SuspectLine::line);
  return found == where->end() ? 0 : found - where->begin() + 1;
}

int64_t MutationReport::count(Fate fate) const {
  return std::ranges::count(mutants, fate, &MutantRecord::fate);
}

std::vector<MutationReport> run_mutants(const MutationOptions& options, const MutationObserver& observer) {
  const RunOptions& run = options.run;
  Backend backend(run.backend, run.emulation);
  const KernelFn kernel = excusing_races(backend.kernel_fn(), run.known_failures, run.backend);
  std::vector<MutationReport> reports;
  for (const MutationCases& cases :
       options.files.empty() ? generated_cases(run, backend) : saved_cases(options, backend))
    observer.operation_done(reports.emplace_back(MutationRun(options, cases, kernel, observer).run()));
  return reports;
}

}  // namespace attncheck
