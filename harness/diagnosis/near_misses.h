// What makes a shrunk failure vanish: the simpler cases that the last round of shrinking saw pass.
#pragma once

#include "harness/domain.h"

namespace attncheck {

// "with lk 16", "without window_left": the few changes of `failing` that are easiest to state.
Names near_misses(const Traits& failing, const std::vector<Traits>& passing);

}  // namespace attncheck
