// Which operations a run covers, and within which settings each draws its cases.
#pragma once

#include <filesystem>
#include <optional>

#include "harness/generate/case_source.h"
#include "harness/types/call.h"

namespace attncheck {

// Which cases: these options serve `run` and `gen`.
struct CaseOptions {
  Names ops;  // if empty, all that fit the rest
  uint64_t seed = 1;
  int64_t cases = 200;
  std::optional<Size> size;             // by default, full on a device and quick on the host
  Names settings;                       // NAME=VALUE
  std::string contract;                 // JSON, in place of the backend's
  std::filesystem::path contract_file;  // that it was read from, if it was
  Emulation emulation;
  std::filesystem::path model;   // a Hugging Face configuration, whose sizes are pinned
  int64_t tp = 1;                // the ranks that the model's heads are divided among
  std::filesystem::path shapes;  // a file of batches, whose lengths the cases take
};

// An operation that was not asked for by name, and that the settings or the given contract do not fit.
struct LeftOut {
  std::string op;
  std::string reason;
};

struct Selection {
  std::vector<CaseSource> sources;  // at least one
  std::vector<LeftOut> left_out;
  Names notes;  // lines that say what the model and the shapes pinned, and what they could not
};

Selection select_operations(const CaseOptions& options, const ContractOf& contract_of);

}  // namespace attncheck
