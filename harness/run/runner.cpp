#include "harness/run/runner.h"

#include <rapidcheck.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <mutex>
#include <set>
#include <span>
#include <utility>

#include "core/error.h"
#include "core/parallel.h"
#include "harness/backend/processor_name.h"
#include "harness/generate/case_drawer.h"
#include "harness/locate/locate.h"
#include "harness/run/baseline_run.h"
#include "harness/run/case_pool.h"
#include "harness/run/input_checksums.h"

namespace attncheck {
namespace {

using Clock = std::chrono::steady_clock;

constexpr Seconds kFullSizeTimeout{600};

// An operation that is undecided when its time is up goes on to this many cases. Otherwise one weak case
// would decide how a short run ends.
constexpr int64_t kLeastCasesIfUndecided = 20;

constexpr size_t kShrunkRefusals = 3;  // each with another message

// Nearly each of a run's first cases reaches new code, so variations start only after this many.
constexpr int64_t kCasesBeforeVarying = 32;

class OperationRun {
 public:
  OperationRun(const CaseSource& source, const Kernels& kernels, LiveReport& live, RunObserver& observer,
               CoverageTally& tally, std::optional<Seconds> time)
      : source_(source),
        kernels_(kernels),
        live_(live),
        options_(live.report().options),
        observer_(observer),
        tally_(tally),
        time_(time) {
    if (!time && options_.cases < kLeastCasesToCombine) return;
    const Combinations possible = Combinations::of(source, levels_.emplace(source.allowed));
    live.change([&](RunReport& report) { report.operations.back().possible = possible; });
  }

  void work(const KernelFn& kernel) {
    try {
      while (const std::optional<Task> task = start_case()) run_and_record(kernel, *task);
    } catch (...) {
      abandoned_ = true;
      throw;
    }
  }

  // Adds the operation's known failures to the report, with the verdicts on their saved cases.
  void add_known_failures(const KernelFn& kernel) {
    const size_t first = live_.report().known_failures.size();
    for (KnownFailure known : options_.known_failures) {
      if (!known.applies_to(source_.operation->name, options_.backend)) continue;
      if (!known.saved.empty())
        known.saved_verdict = CaseCheck(load_case(known.saved), source_.contract).run(kernel);
      live_.change([&](RunReport& report) {
        report.known_failures.push_back(std::move(known));
        known_ = std::span(report.known_failures).subspan(first);
      });
    }
    start_ = Clock::now();
  }

 private:
  struct Task {
    int64_t drawn = 0;                       // the index of the latest drawn case
    std::optional<CasePool::Parent> parent;  // if this is not that case, but the variation that follows it

    int64_t index() const { return parent ? kVariedIndices + drawn : drawn; }
  };

  // A baseline stores only cases that can be drawn again, so its update spends no time on others.
  bool varies() const { return time_ && options_.emulation && !options_.update_baseline; }

  Seconds elapsed() const { return Clock::now() - start_; }

  bool has_time() const {
    const OperationReport& so_far = live_.report().operations.back();
    return taken_ == 0 || elapsed() < *time_ ||
           (taken_ < kLeastCasesIfUndecided && !so_far.cases.empty() && !so_far.undecided().empty());
  }

  // Nothing, if there is no more to do.
  std::optional<Task> start_case() {
    const std::lock_guard lock(mutex_);
    Task task{options_.shard + taken_ * options_.shards};
    if (abandoned_ || kernels_.is_lost() || (time_ ? !has_time() : task.drawn >= options_.cases)) return {};
    if (!pool_.empty() && task.drawn >= kVariedIndices) return {};
    is_varying_ = !is_varying_ && taken_ >= kCasesBeforeVarying && !pool_.empty();
    if (is_varying_) {
      task = {task.drawn - options_.shards, pool_.take_turn()};
    } else {
      ++taken_;
    }
    observer_.case_started(task.index());
    return task;
  }

  const KnownFailure* excuse_for(const CaseResult& result) const {
    const auto found = std::ranges::find_if(known_, [&](const KnownFailure& k) { return k.excuses(result); });
    return found == known_.end() ? nullptr : &*found;
  }

  // A known failure is not shrunk, and so leaves that time to new ones. Refusals are counted apart, so that a
  // wrong answer among hundreds of them is shrunk too.
  Seconds shrink_time_for(const CaseResult& failed) {
    if (excuse_for(failed) != nullptr || kernels_.is_lost()) return Seconds(0);
    const std::lock_guard lock(mutex_);
    const bool is_shrunk = failed.verdict.refusal ? refusals_.size() < kShrunkRefusals &&
                                                        refusals_.insert(failed.verdict.detail).second
                                                  : failures_++ < kShrunkFailures;
    return is_shrunk ? options_.shrink_time : Seconds(0);
  }

  bool wants_lines(const CaseResult& diagnosed) {
    const std::lock_guard lock(mutex_);
    return options_.emulation && can_locate(diagnosed.verdict) &&
           located_.insert(diagnosed.verdict.kind).second;
  }

  void run_and_record(const KernelFn& kernel, const Task& task) {
    const auto start = Clock::now();
    const int64_t index = task.index();
    const rc::Shrinkable<AnySpec> spec =
        task.parent ? source_.vary(task.parent->spec, index) : source_.draw(index);
    const auto record_of = [&](const CaseResult& result) {
      CaseRecord record{index, result, {}, Clock::now() - start};
      if (task.parent) record.varied_from = task.parent->index;
      if (result.verdict.failed()) record.saved = options_.out / source_.file_name(index);
      if (const KnownFailure* known = excuse_for(result)) record.known = known->reason;
      if (levels_) {
        record.levels = levels_->of(result.setting_values);
        const LevelSet drawn = levels_->of(spec.value().origin->choices);
        if ((drawn & ~record.levels).any()) record.drawn_levels = drawn;
      }
      return record;
    };
    std::vector<EmulatedWork> work;  // of the calls before shrinking
    bool has_failed = false;
    const KernelFn observed = [&](const Call& call) {
      CallResult called = kernel(call);
      if (!has_failed) work.push_back(called.work);
      return called;
    };
    CaseResult result = run_spec(
        source_, spec, task.drawn, observed,
        [this](const CaseResult& failed) { return shrink_time_for(failed); },
        [&](const CaseResult& failed) {
          has_failed = true;
          live_.hold(record_of(failed));
        },
        [this](const CaseResult& diagnosed) { return wants_lines(diagnosed); });
    if (result.verdict.failed()) result.smallest.expected = source_.operation->reference(result.smallest);
    CaseRecord record = record_of(result);

    const std::lock_guard lock(mutex_);
    record = live_.add(std::move(record));
    Novelty novelty = Novelty::none;
    live_.change([&](RunReport& report) {
      report.operations.back().time = elapsed();
      for (const EmulatedWork& call : work) {
        for (const auto& [name, counts] : call.counts) report.operations.back().emulated[name] += counts;
        for (const KernelCoverage& launched : call.coverage)
          novelty = std::max(novelty, tally_.add(launched, report.code));
      }
      if (options_.emulation && result.verdict.outcome == Outcome::pass && !result.is_empty &&
          std::ranges::all_of(work, [](const EmulatedWork& call) { return call.counts.empty(); }))
        ++report.operations.back().unlaunched;
      count_for_known_failures(result, work);
    });
    // The variations of a failure would mostly fail again, and those of a skipped case be skipped.
    if (varies() && result.verdict.outcome == Outcome::pass) pool_.offer({index, spec.value()}, novelty);
    observer_.case_checked(index, spec.value());
    observer_.case_done(live_.report(), record);
  }

  void count_for_known_failures(const CaseResult& result, const std::vector<EmulatedWork>& work) {
    const bool passed = result.verdict.outcome == Outcome::pass && !result.is_empty;
    for (KnownFailure& known : known_) {
      if (!known.race.empty() && !options_.emulation) continue;  // only the emulator sees races
      const bool had_race = std::ranges::any_of(work, [&](const EmulatedWork& call) {
        return std::ranges::any_of(call.races, [&](const Race& race) { return known.lists(race); });
      });
      known.passed += passed && !had_race && known.covers(result.setting_values) ? 1 : 0;
      known.failed += had_race || known.excuses(result) ? 1 : 0;
    }
  }

  const CaseSource& source_;
  const Kernels& kernels_;
  LiveReport& live_;
  const RunOptions& options_;
  RunObserver& observer_;
  CoverageTally& tally_;
  std::optional<Seconds> time_;
  std::optional<Levels> levels_;  // if the run counts combinations
  std::span<KnownFailure> known_;
  Clock::time_point start_;
  int64_t taken_ = 0;  // drawn cases
  CasePool pool_;
  bool is_varying_ = false;  // the latest case is a variation
  std::set<std::string> refusals_;
  std::set<FailureKind> located_;
  int64_t failures_ = 0;
  std::atomic<bool> abandoned_ = false;
  std::mutex mutex_;  // for the counts, the pool, the observer, and the report's cases
};

std::string processor_of(const Kernels& kernels, const Emulation& emulation) {
  if (emulation)
    return fmt::format("{} with {}", emulation.device(),
                       count_of(emulation.multiprocessors, "multiprocessor"));
  return kernels.processor.empty() ? host_processor_name() : kernels.processor;
}

}  // namespace

void run_cases(LiveReport& live, const Kernels& kernels, RunObserver& observer) {
  const RunOptions& options = live.report().options;
  expect_writable(options.out / "case.safetensors");
  const Selection selection = select_operations(options, kernels.contract_of);
  const std::vector<CaseSource>& sources = selection.sources;
  live.change([&](RunReport& report) {
    report.options.size = sources[0].size;
    report.device = kernels.device;
    report.left_out = selection.left_out;
    report.notes = selection.notes;
    report.inputs = input_checksums(options, selection);
  });
  std::optional<BaselineRun> baseline;
  if (!options.baseline.empty()) baseline.emplace(live, selection, processor_of(kernels, options.emulation));
  const int jobs = options.jobs.value_or(1);
  std::vector<KernelFn> kernel_of_job;
  for (int job = 0; job < jobs; ++job)
    kernel_of_job.push_back(excusing_races(kernels.for_job(job), options.known_failures, options.backend));

  CoverageTally tally;
  observer.started(live.report());
  for (const CaseSource& source : sources) {
    live.change([&](RunReport& report) {
      report.operations.push_back({source.operation->name, {}, source.allowed.features(), {}});
    });
    observer.operation_started(source);
    OperationRun run(source, kernels, live, observer, tally,
                     options.time ? std::optional(*options.time / sources.size()) : std::nullopt);
    run.add_known_failures(kernel_of_job[0]);
    if (jobs == 1) {
      run.work(kernel_of_job[0]);
    } else {
      parallel_for(jobs, [&](int64_t job) { run.work(kernel_of_job[job]); }, jobs);
    }
    if (!kernels.is_lost()) {
      const SupportsAdvice advice =
          advise_supports(source, live.report().operations.back(), kernel_of_job[0], options.shrink_time);
      live.change([&](RunReport& report) { report.operations.back().advice = advice; });
      if (baseline) baseline->run(source, kernel_of_job);
    }
    if (kernels.is_lost())
      live.change(
          [](RunReport& report) { report.incomplete = "the device can run nothing more in this process"; });
    observer.operation_done(live.report());
  }
  if (baseline) baseline->finish();
  live.finish();
}

Seconds usual_timeout(const Backend& backend, Size size) {
  if (backend.emulation()) return Backend::kEmulatedTimeout;
  return size == Size::full && backend.device() == ATTNCHECK_CPU ? kFullSizeTimeout
                                                                 : Backend::kDefaultTimeout;
}

void run_backend(LiveReport& live, RunObserver& observer) {
  const RunOptions& options = live.report().options;
  expect_writable(options.out / "case.safetensors");  // before a backend that may take long to open
  std::deque<Backend> workers;
  Backend& first = workers.emplace_back(options.backend, options.emulation);
  if (options.ops.empty() && !first.names_its_operations())
    reject("{} does not say what it computes: give --op, or mark it with @attncheck.kernel", options.backend);
  const bool on_host = first.runs_on_host();
  const Size size = options.size.value_or(on_host ? Size::quick : Size::full);
  // A case at full size can take gigabytes, and the reference is threaded anyway.
  const int jobs = options.jobs.value_or(on_host ? std::min(thread_count(), size == Size::full ? 2 : 16) : 1);
  live.change([&](RunReport& report) {
    report.options.size = size;
    report.options.jobs = jobs;
  });

  const auto for_job = [&](int job) {
    Backend& worker = job == 0 ? first : workers.emplace_back(options.backend, options.emulation);
    worker.set_timeout(options.timeout.value_or(usual_timeout(worker, size)));
    return worker.kernel_fn();
  };
  run_cases(live,
            {first.description(), first.processor(),
             [&](const std::string& op) { return first.contract(op); }, for_job},
            observer);
}

RunReport run_backend(const RunOptions& options, RunObserver& observer) {
  LiveReport live(options);
  run_backend(live, observer);
  return live.report();
}

}  // namespace attncheck
