// Limits on input, all above real use. docs/guide/case-files.md lists them.
#pragma once

#include <cstdint>

namespace attncheck::limits {

inline constexpr int64_t kHeaderBytes = int64_t{4} << 20;
inline constexpr int64_t kTensorBytes = int64_t{1} << 38;
inline constexpr int64_t kRank = 8;
inline constexpr int64_t kJsonDepth = 16;
inline constexpr int64_t kRequests = int64_t{1} << 20;
inline constexpr int64_t kTokens = int64_t{1} << 26;  // queries in a batch; keys in a request
inline constexpr int64_t kPosition = int64_t{1} << 29;
inline constexpr int64_t kHeads = 4096;
inline constexpr int64_t kHeadDim = 4096;

}  // namespace attncheck::limits
