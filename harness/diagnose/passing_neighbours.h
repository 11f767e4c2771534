// What makes a shrunk failure vanish: the simpler cases that the last round of shrinking saw pass.
#pragma once

#include "harness/types/settings.h"

namespace attncheck {

struct PassingChange {
  Names settings;
  std::string text;        // "with lk 16", "without window_left"
  bool turns_off = false;  // one feature, and changes nothing else
};

bool is_derived_setting(const std::string& name);

// The few changes of `failing` that are easiest to state.
std::vector<PassingChange> passing_neighbours(const AllowedSettings& settings, const SettingValues& failing,
                                              const std::vector<SettingValues>& passing);

}  // namespace attncheck
