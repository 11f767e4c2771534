// Included by the patched copy of the attention kernels that plant.cmake makes.
#pragma once

#include <cstdlib>
#include <string_view>

inline bool planted(std::string_view fault) {
  static const char* const chosen = std::getenv("ATTNCHECK_PLANT");
  return chosen != nullptr && fault == chosen;
}
