// A baseline file. docs/internals/baselines.md has the format.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "harness/baseline/outputs.h"

namespace attncheck::baseline {

struct StoredCase {
  int64_t index = 0;
  std::string summary;     // for people who read the file
  std::string recipe;      // JSON
  bool repeatable = true;  // two calls gave the same bits
  StoredOutputs result;
};

struct Baseline {
  std::string device;
  std::map<std::string, std::vector<StoredCase>> operations;
  std::string checksum;  // of a file that was read
};

// Rejects a file that is damaged in any part.
Baseline read_baseline(const std::filesystem::path& path);

// Replaces these operations in the file, and keeps its others, even if another process stores them meanwhile.
// Returns whether the file changed.
bool update_baseline(const std::filesystem::path& path, const Baseline& fresh);

// Rejects an update that would lose another device's results.
void expect_same_device(const Baseline& stored, const std::string& device, const std::filesystem::path& path);

}  // namespace attncheck::baseline
