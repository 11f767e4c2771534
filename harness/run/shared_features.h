// What sets some cases apart from the others.
#pragma once

#include <string>
#include <vector>

#include "harness/types/settings.h"

namespace attncheck {

// One value for each setting. Where each request has its own, it is the largest.
Params largest_values(const SettingValues& setting_values);

// "dtype bf16, and causal; that is true of 3 of the 120 other cases". Empty unless some limits on settings
// hold for all of `these`, and for too few of the others to be chance.
std::string shared_features(const std::vector<Params>& these, std::vector<Params> others);

}  // namespace attncheck
