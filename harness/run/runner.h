// The run loop, for the command line and for Python alike: generated cases on a kernel, and their records.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <optional>

#include "harness/backend/backend.h"
#include "harness/run/known_failures.h"
#include "harness/run/selection.h"

namespace attncheck {

inline constexpr int kShrunkFailures = 5;  // of each operation; later ones are saved as they are

struct RunOptions : CaseOptions {
  std::string backend;            // as reports and known failures name it
  bool replay_in_python = false;  // the kernel has no name that the command line could load
  std::optional<Seconds> time;    // for the whole run, in place of `cases`
  int64_t shard = 0;              // takes the cases whose index leaves this remainder
  int64_t shards = 1;
  std::filesystem::path out = "failures";
  std::optional<Seconds> timeout;
  Seconds shrink_time{10};
  std::optional<int> jobs;
  std::vector<KnownFailure> known_failures;
  std::filesystem::path known_failures_file;  // that they were read from
};

struct CaseRecord {
  int64_t index = 0;
  CaseResult result;  // without the tensors
  std::filesystem::path saved;
  Seconds time{};
  std::string known;  // the reason, if it is a known failure
};

struct OperationReport {
  std::string op;
  std::vector<CaseRecord> cases;  // by index
  Names features;                 // all that the run could have covered
  Seconds time{};

  int64_t count(Outcome outcome) const;
  int64_t known() const;                            // of the failures
  std::map<std::string, int64_t> coverage() const;  // passes that are not weak, for each feature
};

struct RunReport {
  RunOptions options;  // with `size` decided
  std::string device;
  std::vector<OperationReport> operations;
  std::vector<LeftOut> left_out;
  std::vector<KnownFailure> known_failures;  // those of this backend and these operations
  bool stopped = false;                      // early, because the device was lost

  int64_t count(Outcome outcome) const;
  int64_t known() const;
};

// Called one at a time. A case that is done belongs to the report's last operation.
class RunObserver {
 public:
  virtual ~RunObserver() = default;
  virtual void started(const RunReport& /*report*/) {}
  virtual void operation_started(const CaseSource& /*source*/) {}  // which lasts as long as the run
  virtual void case_started(int64_t /*index*/) {}
  virtual void case_done(const RunReport& /*report*/, const CaseRecord& /*record*/) {}
  virtual void operation_done(const RunReport& /*report*/) {}
};

// What a run checks.
struct Kernels {
  std::string device;  // in words
  ContractOf contract_of;
  std::function<KernelFn(int job)> for_job;  // asked once for each job, after the options are found good
  std::function<bool()> is_lost = [] { return false; };  // then no case is started and no failure is shrunk
};

// By default at the quick size and with one job. A single job calls its kernel on the caller's thread.
RunReport run_cases(const RunOptions& options, const Kernels& kernels, RunObserver& observer);

Seconds usual_timeout(const Backend& backend, Size size);

// Runs the cases on `options.backend`, with a worker for each job. The size and the jobs default to what
// suits its device.
RunReport run_backend(RunOptions options, RunObserver& observer);

}  // namespace attncheck
