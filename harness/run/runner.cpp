#include "harness/run/runner.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <span>

#include "core/error.h"
#include "core/parallel.h"
#include "harness/types/error_map.h"

namespace attncheck {
namespace {

using Clock = std::chrono::steady_clock;

constexpr Seconds kFullSizeTimeout{600};

class OperationRun {
 public:
  OperationRun(const CaseSource& source, RunReport& report, RunObserver& observer,
               std::optional<Seconds> time, std::span<KnownFailure> known)
      : source_(source),
        report_(report),
        options_(report.options),
        observer_(observer),
        time_(time),
        known_(known) {}

  void work(Backend& backend) {
    try {
      for (int64_t index = next_index(); index >= 0; index = next_index()) run_case(backend, index);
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
    return more && !abandoned_ ? index : -1;
  }

  // A known failure is not shrunk, and so leaves that time to new ones.
  void run_case(Backend& backend, int64_t index) {
    const auto start = Clock::now();
    Trial trial(source_, index, [&] {
      const bool is_known =
          std::ranges::any_of(known_, [&](const KnownFailure& k) { return k.excuses(trial.result()); });
      return !is_known && failures_++ < kShrunkFailures ? options_.shrink_time : Seconds(0);
    });
    const CaseResult& result = trial.run(backend.kernel_fn());
    CaseRecord record = record_trial(source_, index, result, options_.out);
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
std::span<KnownFailure> add_known_failures(RunReport& report, const CaseSource& source, Backend& backend) {
  const size_t first = report.known_failures.size();
  for (KnownFailure known : report.options.known_failures) {
    if (known.op != source.operation->name ||
        (!known.backend.empty() && known.backend != report.options.backend))
      continue;
    if (!known.saved.empty())
      known.saved_verdict = CaseCheck(load_case(known.saved), source.contract).run(backend.kernel_fn());
    report.known_failures.push_back(std::move(known));
  }
  return std::span(report.known_failures).subspan(first);
}

}  // namespace

CaseRecord record_trial(const CaseSource& source, int64_t index, const CaseResult& result,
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

Seconds usual_timeout(const Backend& backend, Size size) {
  return size == Size::full && backend.device() == ATTNCHECK_CPU ? kFullSizeTimeout
                                                                 : Backend::kDefaultTimeout;
}

RunReport run_cases(const RunOptions& options, RunObserver& observer) {
  expect_writable(options.out / "case.safetensors");
  std::vector<std::unique_ptr<Backend>> backends;
  backends.push_back(std::make_unique<Backend>(options.backend));
  if (options.ops.empty() && !backends[0]->names_its_operations())
    reject("{} does not say what it computes: give --op, or mark it with @attncheck.kernel", options.backend);
  const bool on_host = backends[0]->device() == ATTNCHECK_CPU;
  RunReport report{options, backends[0]->description(), {}};
  report.options.size = options.size.value_or(on_host ? Size::quick : Size::full);
  const Selection selection =
      select_operations(report.options, [&](const std::string& op) { return backends[0]->contract(op); });
  const std::vector<CaseSource>& sources = selection.sources;
  report.left_out = selection.left_out;

  // A case at full size can take gigabytes, and the reference is threaded anyway.
  const bool full = report.options.size == Size::full;
  const int jobs = options.jobs.value_or(on_host ? std::min(thread_count(), full ? 2 : 16) : 1);
  while (std::ssize(backends) < jobs) backends.push_back(std::make_unique<Backend>(options.backend));
  for (const auto& backend : backends)
    backend->set_timeout(options.timeout.value_or(usual_timeout(*backend, *report.options.size)));

  observer.started(report);
  for (const CaseSource& source : sources) {
    report.operations.push_back({source.operation->name, {}, source.allowed.features(), {}});
    observer.operation_started(source);
    OperationRun run(source, report, observer,
                     options.time ? std::optional(*options.time / sources.size()) : std::nullopt,
                     add_known_failures(report, source, *backends[0]));
    parallel_for(jobs, [&](int64_t job) { run.work(*backends[job]); }, jobs);
    OperationReport& done = report.operations.back();
    std::sort(done.cases.begin(), done.cases.end(),
              [](const auto& a, const auto& b) { return a.index < b.index; });
    done.time = run.elapsed();
    observer.operation_done(report);
  }
  return report;
}

}  // namespace attncheck
