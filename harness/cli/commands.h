// The subcommands. Each returns the exit status.
#pragma once

#include <exception>
#include <filesystem>
#include <vector>

#include "harness/report/report_files.h"
#include "harness/run/mutation.h"
#include "harness/run/runner.h"

namespace attncheck::cli {

inline constexpr int kRight = 0;
inline constexpr int kWrong = 1;
inline constexpr int kBadInput = 2;
inline constexpr int kUndecided = 3;
inline constexpr int kNoDevice = 77;

using Path = std::filesystem::path;

// For the commands that work on case files.
struct FileOptions {
  std::vector<Path> files;
  std::string backend;
  std::string contract;  // JSON
  Path contract_file;
  bool saved_contract = false;
  std::optional<Seconds> timeout;
  Emulation emulation;
  std::vector<KnownFailure> known_failures;  // of which only the races count
  Path output;
};

int run(const Names& backends, const RunOptions& options, const ReportPaths& paths);
int compare(const std::string& old_backend, RunOptions options, const ReportPaths& paths);
int mutate(MutationOptions options, const Path& json);
int merge(const std::vector<Path>& files, const ReportPaths& paths);
int gen(const CaseOptions& options, const std::string& backend, const Path& folder);

int eval(const FileOptions& options);
int judge(const FileOptions& options);
int replay(const FileOptions& options);
int golden_check(const FileOptions& options);
int golden_update(const FileOptions& options);
int import_calls(const Path& source, const Path& folder);
int bias(const Path& path, const Params& replaced);

int list(const std::string& backend, const std::string& op, const Emulation& emulation);
int selftest(const std::string& given, const Emulation& emulation);  // empty for the GPU that is here

struct FaultOptions {
  uint64_t seed = 1;
  std::optional<int64_t> cases;
  std::string only;  // part of a name
  bool correct = false;
};

int check_faults(const FaultOptions& options);

// One line on stderr.
void complain(std::string_view message);

// 1 if anything failed. Else 3 if there is a reason in `undecided`, which it prints.
int exit_status(int64_t failed, const std::string& undecided = "");
int status_of(const std::vector<RunReport>& reports);

}  // namespace attncheck::cli
