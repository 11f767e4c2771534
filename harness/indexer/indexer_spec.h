// The generator of `indexer`.
#pragma once

#include "harness/operation.h"

namespace attncheck {

// What the cache holds before the call.
inline const Names kCachedKeysNames{"normal", "needle", "clustered", "ties"};

Recipe draw_indexer(Draw& draw, const GeneratorSettings& settings);

}  // namespace attncheck
