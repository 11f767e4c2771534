// What makes a shrunk failure vanish: the simpler cases that the last round of shrinking saw pass.
#pragma once

#include "harness/types/settings.h"

namespace attncheck {

// "with lk 16", "without window_left": the few changes of `failing` that are easiest to state.
Names passing_neighbours(const AllowedSettings& settings, const SettingValues& failing,
                         const std::vector<SettingValues>& passing);

}  // namespace attncheck
