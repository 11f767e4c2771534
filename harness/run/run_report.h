// What a run was asked to do, and what it found.
#pragma once

#include <filesystem>
#include <map>
#include <optional>

#include "harness/generate/combinations.h"
#include "harness/run/baseline_report.h"
#include "harness/run/known_failures.h"
#include "harness/run/selection.h"
#include "harness/run/source_coverage.h"
#include "harness/run/supports_advice.h"

namespace attncheck {

inline constexpr int kShrunkFailures = 5;  // of each operation; later ones are saved as they are
inline constexpr int kShownChanges = 3;    // of each operation: cases whose change is printed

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
  std::filesystem::path baseline;
  bool update_baseline = false;
  Gate gate = Gate::bits;
};

// Reads I/N. Messages call the text `what`.
void read_shard(std::string_view text, std::string_view what, RunOptions& options);

struct OperationReport {
  std::string op;
  std::vector<CaseRecord> cases;  // by their order()
  Names features;                 // all that the run could have covered
  Seconds time{};
  CountsByKernel emulated;  // if the run is: what the cases did as they were generated
  int64_t unlaunched = 0;   // emulated passes that had work to do, but launched no kernel
  SupportsAdvice advice;
  std::optional<BaselineReport> baseline;
  Combinations possible;  // empty if the run is too short to count them

  int64_t count(Outcome outcome) const;
  int64_t known() const;                            // of the failures
  std::map<std::string, int64_t> coverage() const;  // passes that are not empty, for each feature
  CombinationCounts combinations() const;           // that those passes had
  std::string shared() const;                       // what sets the new failures apart from the passes
  bool failed() const;                              // it has a new failure, or its baseline's gate failed
  std::string undecided() const;                    // why; empty if it is not, or if it failed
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
  Names notes;                                // of the selection
  std::vector<KnownFailure> known_failures;   // those of this backend and these operations
  std::string incomplete;                     // why the run ended early, if it did
  std::string baseline_update;                // what became of a baseline that was to be updated
  std::map<std::string, std::string> inputs;  // checksums of the files that decide the cases and the verdicts
  SourceCoverage code;  // if the run is emulated: what its cases reached as they were generated

  int64_t count(Outcome outcome) const;
  int64_t known() const;
  RunResult result() const;
};

// Why cases with these outcomes decide too little, or empty. An empty case counts as none of the three.
std::string why_undecided(int64_t decided, int64_t weak, int64_t skipped);

}  // namespace attncheck
