// `attncheck mutate`: which small changes to a kernel's code its cases would notice.
#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "harness/mutate/changes.h"
#include "harness/run/run_report.h"

namespace attncheck {

struct MutationOptions {
  RunOptions run;
  std::vector<std::filesystem::path> files;  // saved cases, in place of generated ones
  int64_t mutants = 50;
  std::vector<uint32_t> ids;           // in place of a sample
  std::optional<Seconds> locate_time;  // to search for each caught mutant, as for a bug

  // With these, allclose with the outputs of the kernel as compiled stands in for attncheck's verdict.
  std::optional<double> rtol, atol;
  Names compared;  // outputs; if empty, all
};

// A mutant is `invalid` if the emulator cannot run it.
enum class Fate : uint8_t { caught, survived, unreached, invalid };
inline const Names kFateNames{"caught", "survived", "unreached", "invalid"};

struct MutantRecord {
  uint32_t id = 0;
  std::string kernel;
  std::string line;            // with its call chain
  std::filesystem::path file;  // the chain's first link
  int64_t line_number = 0;
  std::string instruction;
  Change change;

  Fate fate = Fate::unreached;
  int64_t cases = 0;                              // that reached it, up to the one that caught it
  bool changes_bits = false;                      // of some output, in a case that passed
  int64_t caught_by = 0;                          // the case's index
  Verdict verdict;                                // of that case
  std::optional<std::vector<SuspectLine>> where;  // what a report on that failure names

  // Counting from 1, or 0 if `where` does not have the mutant's line.
  int64_t rank() const;
};

struct MutationReport {
  std::string op;
  int64_t cases = 0;
  int64_t usable_cases = 0;  // those that the kernel as compiled does not fail or skip
  int64_t possible = 0;      // mutants
  std::vector<MutantRecord> mutants;
  std::vector<uint32_t> absent;  // ids that were asked for, but that no launched kernel has

  int64_t count(Fate fate) const;
};

struct MutationObserver {
  std::function<void(const std::string& text)> progress;
  std::function<void(const MutationReport&)> operation_done;
};

std::vector<MutationReport> run_mutants(const MutationOptions& options, const MutationObserver& observer);

}  // namespace attncheck
