// What a run was asked to do, and what it found.
#pragma once

#include <filesystem>
#include <map>
#include <optional>

#include "harness/run/known_failures.h"
#include "harness/run/selection.h"
#include "harness/run/supports_advice.h"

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
  std::string known;       // the reason, if it is a known failure
  bool cut_short = false;  // the run ended while this failure was shrunk or diagnosed
};

struct OperationReport {
  std::string op;
  std::vector<CaseRecord> cases;  // by index
  Names features;                 // all that the run could have covered
  Seconds time{};
  std::optional<CountsByKernel> emulated;  // if the run is: what the cases did as they were generated
  int64_t unlaunched = 0;                  // emulated passes that had work to do, but launched no kernel
  SupportsAdvice advice;

  int64_t count(Outcome outcome) const;
  int64_t known() const;                            // of the failures
  std::map<std::string, int64_t> coverage() const;  // passes that are not empty, for each feature
  std::string undecided() const;                    // why; empty if it is not, or has a new failure
};

// A failure that is not known outranks the rest. Otherwise a run passes if it is complete and decides each of
// its operations.
enum class RunResult : uint8_t { pass, undecided, fail };
inline const Names kRunResultNames{"pass", "undecided", "fail"};

struct RunReport {
  RunOptions options;  // with `size` decided
  std::string device;
  std::vector<OperationReport> operations;
  std::vector<LeftOut> left_out;
  Names notes;                               // of the selection
  std::vector<KnownFailure> known_failures;  // those of this backend and these operations
  std::string incomplete;                    // why the run ended early, if it did

  int64_t count(Outcome outcome) const;
  int64_t known() const;
  RunResult result() const;
};

// Why cases with these outcomes decide too little, or empty. An empty case counts as none of the three.
std::string why_undecided(int64_t decided, int64_t weak, int64_t skipped);

}  // namespace attncheck
