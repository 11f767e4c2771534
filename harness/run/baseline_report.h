// How a kernel did on one operation's stored cases, and whether that fails the run.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "harness/baseline/outputs.h"
#include "harness/run/case_record.h"

namespace attncheck {

enum class Gate : uint8_t { bits, error };
inline const Names kGateNames{"bits", "error"};

// A kernel's outputs beside the stored ones.
struct Drift {
  std::vector<baseline::OutputChange> changes;
  double old_share = 0;
  baseline::ErrorSizes old_errors{};
  baseline::RowErrors errors{};  // measured only if the bits differ
};

struct BaselineRecord {
  CaseRecord record;
  std::optional<Drift> drift;  // if there are both old outputs and new
  bool repeatable = true;      // only an update tests this

  bool changed() const { return drift && !drift->changes.empty(); }
  bool is_broken() const { return record.is_new_failure(); }
};

struct BaselineReport {
  Gate gate = Gate::bits;
  bool is_update = false;
  bool is_missing = false;            // the file has no cases of the operation
  std::string other_device;           // where they were stored, if not here. Their bits are then not compared
  std::vector<BaselineRecord> cases;  // by index
  int64_t dropped = 0;                // of the cases that the file had, those that an update does not keep

  std::string failure() const;    // why the run fails, or empty
  std::string undecided() const;  // why it cannot pass although it does not fail, or empty
};

}  // namespace attncheck
