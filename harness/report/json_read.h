// A JSON report, read back so that shards can be merged.
#pragma once

#include <filesystem>
#include <vector>

#include "harness/run/comparison.h"

namespace attncheck {

struct SavedReport {
  RunReport run;
  std::string old_backend;  // both only in a report of `compare`
  std::vector<ComparedOperation> compared;
};

// One for each backend in the file. Rejects a damaged report, and one that another release wrote.
std::vector<SavedReport> read_reports(const std::filesystem::path& path);

}  // namespace attncheck
