// Reads the batches of --shapes. docs/guide/models.md describes the formats.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "harness/generate/given.h"

namespace attncheck {

class BatchCollector;

struct ShapesFile {
  std::vector<GivenBatch> batches;  // at least one, and none is empty
  std::string reading;              // where the lengths came from: "queries from 'q_len', keys from 'kv_len'"
};

ShapesFile read_shapes(const std::filesystem::path& path);

// A line that holds no JSON: a comment, or the fence around text that was copied from Markdown.
inline bool starts_remark(std::string_view text) {
  return text.starts_with('#') || text.starts_with("//") || text.starts_with("```");
}

// One for each format.
void collect_csv(std::string_view text, BatchCollector& batches);
void collect_json(std::string_view text, BatchCollector& batches);

}  // namespace attncheck
