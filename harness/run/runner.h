// Runs generated cases on a backend.
#pragma once

#include <filesystem>
#include <map>
#include <optional>

#include "harness/backend/backend.h"
#include "harness/run/known_failures.h"
#include "harness/run/selection.h"

namespace attncheck {

inline constexpr int kShrunkFailures = 5;  // of each operation; later ones are saved as they are

struct RunOptions : CaseOptions {
  std::string backend;
  std::optional<Seconds> time;  // for the whole run, in place of `cases`
  int64_t shard = 0;            // takes the cases whose index leaves this remainder
  int64_t shards = 1;
  std::filesystem::path out = "failures";
  std::optional<Seconds> timeout;
  Seconds shrink_time{10};
  std::optional<int> jobs;
  std::vector<KnownFailure> known_failures;
};

struct CaseRecord {
  int64_t index = 0;
  CaseResult result;  // without the tensors
  std::filesystem::path saved;
  Seconds time{};
  std::string known;  // the reason, if it is a known failure
};

// Saves a failure's smallest case in the folder `out`.
CaseRecord record_trial(const CaseSource& source, int64_t index, const CaseResult& result,
                        const std::filesystem::path& out);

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

  int64_t count(Outcome outcome) const;
  int64_t known() const;
};

// Called one at a time. A case that is done belongs to the report's last operation.
class RunObserver {
 public:
  virtual ~RunObserver() = default;
  virtual void started(const RunReport& /*report*/) {}
  virtual void operation_started(const CaseSource& /*source*/) {}  // which lasts as long as the run
  virtual void case_done(const RunReport& /*report*/, const CaseRecord& /*record*/) {}
  virtual void operation_done(const RunReport& /*report*/) {}
};

Seconds usual_timeout(const Backend& backend, Size size);

RunReport run_cases(const RunOptions& options, RunObserver& observer);

}  // namespace attncheck
