// Limits on draft trees and vocabularies, all above real use.
#pragma once

#include <cstdint>

namespace attncheck::limits {

inline constexpr int64_t kTreeNodes = 4096;
inline constexpr int64_t kTreeSteps = 4096;
inline constexpr int64_t kTreeBranches = 4096;
inline constexpr int64_t kVocabulary = int64_t{1} << 20;

}  // namespace attncheck::limits
