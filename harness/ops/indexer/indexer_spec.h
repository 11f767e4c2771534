// The generator of `indexer`.
#pragma once

#include "harness/types/operation.h"

namespace attncheck {

// What the cache holds before the call.
inline const Names kCachedKeysNames{"normal", "needle", "clustered", "ties"};

AnySpec draw_indexer(Draw& draw, const DrawContext& context);

}  // namespace attncheck
