// The generator of `topk`.
#pragma once

#include "harness/generate/placement_spec.h"

namespace attncheck {

// The largest buffer of candidates that a shipped radix select has had.
inline constexpr int64_t kLongRow = 16384;

inline const Names kTransformNames{"none", "offsets", "page_table"};
inline const Names kScoresNames{"normal", "clustered", "ties", "zeros", "extreme", "sorted"};

AnySpec draw_topk(Draw& draw, const DrawContext& context);

}  // namespace attncheck
