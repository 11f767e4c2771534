#include "harness/run/runner.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <mutex>
#include <span>
#include <utility>

#include "core/error.h"
#include "core/parallel.h"
#include "harness/types/error_map.h"

namespace attncheck {
namespace {

using Clock = std::chrono::steady_clock;

constexpr Seconds kFullSizeTimeout{600};

// Saves a failure's smallest case in the folder `out`.
CaseRecord record_of(const CaseSource& source, int64_t index, const CaseResult& result,
                     const std::filesystem::path& out) {
  CaseRecord record{index, result, {}, {}};
  record.result.setting_values = {};
  record.result.smallest_verdict.map = nullptr;
  if (result.verdict.map) record.result.verdict.map = result.verdict.map->coarse();
  if (result.verdict.failed()) {
    Case reproducer = std::exchange(record.result.smallest, {});
    reproducer.expected = source.operation->reference(reproducer);
    record.saved = out / source.file_name(index);
    save_case(reproducer, record.saved);
  }
  return record;
}

class OperationRun {
 public:
  OperationRun(const CaseSource& source, const Kernels& kernels, RunReport& report, RunObserver& observer,
               std::optional<Seconds> time, std::span<KnownFailure> known)
      : source_(source),
        kernels_(kernels),
        report_(report),
        options_(report.options),
        observer_(observer),
        time_(time),
        known_(known) {}

  void work(const KernelFn& kernel) {
    try {
      for (int64_t index = next_index(); index >= 0; index = next_index()) run_and_record(kernel, index);
    } catch (...) {
      abandoned_ = true;
      throw;
    }
  }

  Seconds elapsed() const { return Clock::now() - start_; }

 private:
  int64_t next_index() {
    const int64_t taken = taken_++;
    const int64_t index = options_.shard + taken * options_.shards;
    const bool more = time_ ? taken == 0 || elapsed() < *time_ : index < options_.cases;
    return more && !abandoned_ && !kernels_.is_lost() ? index : -1;
  }

  // A known failure is not shrunk, and so leaves that time to new ones.
  Seconds shrink_time_for(const CaseResult& failed) {
    const bool is_known =
        std::ranges::any_of(known_, [&](const KnownFailure& k) { return k.excuses(failed); });
    return !is_known && !kernels_.is_lost() && failures_++ < kShrunkFailures ? options_.shrink_time
                                                                             : Seconds(0);
  }

  void run_and_record(const KernelFn& kernel, int64_t index) {
    {
      const std::lock_guard lock(mutex_);
      observer_.case_started(index);
    }
    const auto start = Clock::now();
    const CaseResult result = run_case(source_, index, kernel,
                                       [this](const CaseResult& failed) { return shrink_time_for(failed); });
    CaseRecord record = record_of(source_, index, result, options_.out);
    record.time = Clock::now() - start;

    const std::lock_guard lock(mutex_);
    for (KnownFailure& known : known_) {
      known.passed += result.verdict.outcome == Outcome::pass && known.covers(result.setting_values) ? 1 : 0;
      if (!known.excuses(result)) continue;
      ++known.failed;
      if (record.known.empty()) record.known = known.reason;
    }
    report_.operations.back().cases.push_back(record);
    observer_.case_done(report_, record);
  }

  const CaseSource& source_;
  const Kernels& kernels_;
  RunReport& report_;
  const RunOptions& options_;
  RunObserver& observer_;
  std::optional<Seconds> time_;
  std::span<KnownFailure> known_;
  Clock::time_point start_ = Clock::now();
  std::atomic<int64_t> taken_ = 0;
  std::atomic<int> failures_ = 0;
  std::atomic<bool> abandoned_ = false;
  std::mutex mutex_;
};

// Adds the operation's known failures to the report, with the verdicts on their saved cases.
std::span<KnownFailure> add_known_failures(RunReport& report, const CaseSource& source,
                                           const KernelFn& kernel) {
  const size_t first = report.known_failures.size();
  for (KnownFailure known : report.options.known_failures) {
    if (known.op != source.operation->name ||
        (!known.backend.empty() && known.backend != report.options.backend))
      continue;
    if (!known.saved.empty())
      known.saved_verdict = CaseCheck(load_case(known.saved), source.contract).run(kernel);
    report.known_failures.push_back(std::move(known));
  }
  return std::span(report.known_failures).subspan(first);
}

}  // namespace

int64_t OperationReport::count(Outcome outcome) const {
  return std::count_if(cases.begin(), cases.end(),
                       [&](const CaseRecord& record) { return record.result.verdict.outcome == outcome; });
}

int64_t OperationReport::known() const {
  return std::ranges::count_if(cases, [](const CaseRecord& record) { return !record.known.empty(); });
}

std::map<std::string, int64_t> OperationReport::coverage() const {
  std::map<std::string, int64_t> passes;
  for (const std::string& feature : features) passes[feature] = 0;
  for (const CaseRecord& record : cases) {
    if (record.result.verdict.outcome != Outcome::pass) continue;
    for (const std::string& feature : record.result.features) ++passes[feature];
  }
  return passes;
}

int64_t RunReport::count(Outcome outcome) const {
  int64_t total = 0;
  for (const OperationReport& operation : operations) total += operation.count(outcome);
  return total;
}

int64_t RunReport::known() const {
  int64_t total = 0;
  for (const OperationReport& operation : operations) total += operation.known();
  return total;
}

RunReport run_cases(const RunOptions& options, const Kernels& kernels, RunObserver& observer) {
  expect_writable(options.out / "case.safetensors");
  const Selection selection = select_operations(options, kernels.contract_of);
  const std::vector<CaseSource>& sources = selection.sources;
  RunReport report{options, kernels.device, {}, selection.left_out};
  report.options.size = sources[0].size;
  const int jobs = options.jobs.value_or(1);
  std::vector<KernelFn> kernel_of_job;
  for (int job = 0; job < jobs; ++job) kernel_of_job.push_back(kernels.for_job(job));

  observer.started(report);
  for (const CaseSource& source : sources) {
    report.operations.push_back({source.operation->name, {}, source.allowed.features(), {}});
    observer.operation_started(source);
    OperationRun run(source, kernels, report, observer,
                     options.time ? std::optional(*options.time / sources.size()) : std::nullopt,
                     add_known_failures(report, source, kernel_of_job[0]));
    if (jobs == 1) {
      run.work(kernel_of_job[0]);
    } else {
      parallel_for(jobs, [&](int64_t job) { run.work(kernel_of_job[job]); }, jobs);
    }
    OperationReport& done = report.operations.back();
    std::sort(done.cases.begin(), done.cases.end(),
              [](const auto& a, const auto& b) { return a.index < b.index; });
    done.time = run.elapsed();
    report.stopped = kernels.is_lost();
    observer.operation_done(report);
  }
  return report;
}

Seconds usual_timeout(const Backend& backend, Size size) {
  return size == Size::full && backend.device() == ATTNCHECK_CPU ? kFullSizeTimeout
                                                                 : Backend::kDefaultTimeout;
}

RunReport run_backend(RunOptions options, RunObserver& observer) {
  expect_writable(options.out / "case.safetensors");  // before a backend that may take long to open
  std::deque<Backend> workers;
  Backend& first = workers.emplace_back(options.backend);
  if (options.ops.empty() && !first.names_its_operations())
    reject("{} does not say what it computes: give --op, or mark it with @attncheck.kernel", options.backend);
  const bool on_host = first.device() == ATTNCHECK_CPU;
  const Size size = options.size.value_or(on_host ? Size::quick : Size::full);
  options.size = size;
  // A case at full size can take gigabytes, and the reference is threaded anyway.
  options.jobs = options.jobs.value_or(on_host ? std::min(thread_count(), size == Size::full ? 2 : 16) : 1);

  const auto for_job = [&](int job) {
    Backend& worker = job == 0 ? first : workers.emplace_back(options.backend);
    worker.set_timeout(options.timeout.value_or(usual_timeout(worker, size)));
    return worker.kernel_fn();
  };
  return run_cases(options,
                   {first.description(), [&](const std::string& op) { return first.contract(op); }, for_job},
                   observer);
}

}  // namespace attncheck
