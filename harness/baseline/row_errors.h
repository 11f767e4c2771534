// How far a kernel's outputs on one case are from the reference. That does not depend on the bounds, which a
// release may change.
#pragma once

#include <array>

#include "harness/check/case_check.h"

namespace attncheck::baseline {

// A change that touches only long requests, as a split does, would be lost among a batch's other rows.
enum class Measure : uint8_t { all, longest, lse };
inline const Names kMeasureNames{"all", "longest", "lse"};
inline constexpr std::array kMeasures{Measure::all, Measure::longest, Measure::lse};

// The typical error of a row, relative to that row.
struct RowError {
  double size = 0;  // 0 if there is no row to measure
  int64_t rows = 0;
  int64_t elements = 0;
  bool in_fp32 = false;  // so the rounding of the output adds nothing to speak of
};

using RowErrors = std::array<RowError, kMeasures.size()>;
using ErrorSizes = std::array<double, kMeasures.size()>;

RowErrors row_errors(const CaseCheck& check);

}  // namespace attncheck::baseline
