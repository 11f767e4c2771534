// The reports of a run's shards, joined into the report of the whole run.
#pragma once

#include <filesystem>
#include <vector>

#include "harness/report/json_read.h"

namespace attncheck {

// One for each backend. Rejects shards that are missing, repeated, incomplete or of another run, and names
// them.
std::vector<SavedReport> merge_shards(const std::vector<std::filesystem::path>& files);

}  // namespace attncheck
