// The classes of the sizes that several operations have. Each list has the least size of every class but the
// first. docs/internals/generators.md says whose kernels change path there.
#pragma once

#include <cstdint>
#include <vector>

namespace attncheck::size_classes {

using Starts = std::vector<int64_t>;

inline const Starts kBatch{1, 2, 9, 33};
inline const Starts kQueries{1, 2, 17, 64, 129, 256};
inline const Starts kKeys{1, 65, 129, 513};
inline const Starts kRows{17, 33, 65};  // of one KV head: queries times the group
inline const Starts kGroup{2, 3, 4, 5, 8, 17};
inline const Starts kHeads{2, 9, 17, 33, 65};
inline const Starts kHeadDim{65, 97, 129, 193};
inline const Starts kPageSize{2, 17, 65, 256};
inline const Starts kTokens{1, 2, 9, 33, 129};
inline const Starts kTopK{33, 257, 1025, 2048, 2049};
inline const Starts kNodes{2, 9, 33, 65};
inline const Starts kSteps{1, 2, 5, 9, 33};

inline constexpr int64_t kKeyTile = 64;
inline constexpr int64_t kChannelTile = 32;
inline constexpr int64_t kPageTile = 16;
inline constexpr int64_t kVector = 8;  // 16 bytes of 16-bit numbers

}  // namespace attncheck::size_classes
