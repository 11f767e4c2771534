#pragma once

#include <chrono>
#include <functional>

#include "core/case_file.h"
#include "harness/types/verdict.h"

namespace attncheck {

using Seconds = std::chrono::duration<double>;

// What came of one call of a kernel. The verdict is a pass if the call itself went well.
struct CallResult {
  Verdict verdict;
  Tensors outputs;
};

// Runs a call: a Case with its parameters filled in, and in `actual` what the outputs hold beforehand. An
// output with the name of an input is that input, updated in place.
using KernelFn = std::function<CallResult(const Case& call)>;

}  // namespace attncheck
