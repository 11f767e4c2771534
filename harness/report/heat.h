// The colours of a heat map.
#pragma once

#include <algorithm>
#include <array>
#include <limits>
#include <string>

#include "harness/types/error_map.h"

namespace attncheck {

// The largest share of a bound that each colour takes, and its label.
inline const std::array<std::pair<float, const char*>, 6> kHeat{
    {{0.5F, "≤ ½"},
     {1.0F, "≤ 1"},
     {3.0F, "≤ 3"},
     {30.0F, "≤ 30"},
     {std::numeric_limits<float>::max(), "more"},
     {std::numeric_limits<float>::infinity(), "∞"}}};

inline size_t heat_of(float share) {
  return std::ranges::count_if(kHeat, [&](const auto& heat) { return share > heat.first; });
}

// A digit for each cell.
inline std::string heat_text(const ErrorMap& map) {
  std::string digits;
  for (const float share : map.cells) digits += static_cast<char>('0' + heat_of(share));
  return digits;
}

}  // namespace attncheck
