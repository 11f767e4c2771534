// One case, as a report keeps it.
#pragma once

#include <filesystem>
#include <string>

#include "harness/run/run_case.h"

namespace attncheck {

struct CaseRecord {
  int64_t index = 0;
  CaseResult result;  // without the tensors. Late in a long run, only a failure keeps its settings' values
  std::filesystem::path saved;
  Seconds time{};
  std::string known;       // the reason, if it is a known failure
  bool cut_short = false;  // the run ended while this failure was shrunk or diagnosed
  bool is_stored = false;  // the case is a baseline's, so no seed gives it
  std::string replay;      // the command, if the record was read from a report

  bool is_new_failure() const { return result.verdict.failed() && known.empty(); }
};

}  // namespace attncheck
