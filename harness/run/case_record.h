// One case, as a report keeps it.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <utility>

#include "harness/generate/levels.h"
#include "harness/run/run_case.h"

namespace attncheck {

// A varied case has the index of the drawn case before it, plus this. So it takes no index from those.
inline constexpr int64_t kVariedIndices = 1'000'000'000;

struct CaseRecord {
  int64_t index = 0;
  CaseResult result;  // without the tensors. Late in a long run, only a failure keeps its settings' values
  std::filesystem::path saved;
  Seconds time{};
  std::string known;                   // the reason, if it is a known failure
  bool cut_short = false;              // the run ended while this failure was shrunk or diagnosed
  bool is_stored = false;              // the case is a baseline's, so no seed gives it
  std::string replay;                  // the command, if the record was read from a report
  std::optional<int64_t> varied_from;  // the case that this one is a variation of. Then no seed gives it
  LevelSet levels;                     // if its run counts combinations
  LevelSet drawn_levels;               // those of its spec, if the case lacks some of them

  bool is_new_failure() const { return result.verdict.failed() && known.empty(); }

  // Reports list cases in this order. The first number is a drawn case's index.
  std::pair<int64_t, bool> order() const {
    return {varied_from ? index - kVariedIndices : index, varied_from.has_value()};
  }
};

}  // namespace attncheck
