// Failures that a project knows of and has yet to fix; docs/guide/command-line.md has the file's format.
#pragma once

#include <filesystem>
#include <optional>

#include "harness/run/run_case.h"

namespace attncheck {

// An entry describes cases by their settings, and never by a seed, which means other cases in another
// release.
struct KnownFailure {
  std::string op;
  std::string reason;
  std::string backend;  // empty for all
  std::optional<FailureKind> kind;
  Names settings;  // that `when` limits
  AllowedSettings when;
  std::filesystem::path saved;  // a case that shows the failure, or empty

  // What a run found.
  int64_t failed = 0;
  int64_t passed = 0;
  std::optional<Verdict> saved_verdict;

  bool covers(const SettingValues& setting_values) const;
  bool excuses(const CaseResult& result) const;
  bool is_fixed() const;
  std::string text() const;
};

std::vector<KnownFailure> read_known_failures(const std::filesystem::path& path);

}  // namespace attncheck
