// What a pass of an attention state is worth: whether zeros would have passed too, and a typical allowance.
#pragma once

#include "harness/types/verdict.h"
#include "reference/attention/state.h"

namespace attncheck {

// Makes `verdict` weak if some request's output could have been zeros. `doubtful` is a row whose error is
// beyond the cheap allowance, or -1.
void measure_power(Verdict& verdict, const reference::Expectation& expectation,
                   const reference::Rounding& out_rounding, int64_t doubtful);

}  // namespace attncheck
