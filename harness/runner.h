// Runs generated cases on a backend.
#pragma once

#include <filesystem>
#include <map>
#include <optional>

#include "harness/backend.h"
#include "harness/trial.h"

namespace attncheck {

// Which cases: these options serve `run` and `gen`.
struct CaseOptions {
  Names ops;  // all, if empty
  uint64_t seed = 1;
  int64_t cases = 200;
  std::optional<Size> size;  // by default, full on a device and quick on the host
  Names settings;            // NAME=VALUE
  std::string contract;      // JSON, in place of the backend's
};

struct RunOptions : CaseOptions {
  std::string backend;
  std::optional<Seconds> time;  // for the whole run, in place of `cases`
  int64_t shard = 0;            // takes the cases whose index leaves this remainder
  int64_t shards = 1;
  std::filesystem::path out = "failures";
  std::optional<Seconds> timeout;
  Seconds shrink_time{10};
  std::optional<int> jobs;
};

struct CaseRecord {
  int64_t index = 0;
  TrialResult result;  // without the tensors
  std::filesystem::path saved;
  Seconds time{};
};

struct OperationReport {
  std::string op;
  std::vector<CaseRecord> cases;  // by index
  Names features;                 // all that the run could have covered
  Seconds time{};

  int64_t count(Outcome outcome) const;
  std::map<std::string, int64_t> coverage() const;  // passes that are not weak, for each feature
};

struct RunReport {
  RunOptions options;  // with `size` decided
  std::string device;
  std::vector<OperationReport> operations;

  int64_t count(Outcome outcome) const;
};

// Called one at a time.
class RunObserver {
 public:
  virtual ~RunObserver() = default;
  virtual void started(const RunReport& /*report*/) {}
  virtual void case_done(const RunReport& /*report*/, const CaseRecord& /*record*/) {
  }  // of the last operation
  virtual void operation_done(const RunReport& /*report*/) {}
};

// One source for each operation that is asked for and that `contract_of` gives a contract for.
std::vector<CaseSource> case_sources(
    const CaseOptions& options,
    const std::function<std::optional<std::string>(const std::string& op)>& contract_of);

RunReport run_cases(const RunOptions& options, RunObserver& observer);

}  // namespace attncheck
