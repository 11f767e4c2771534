// Which pairs of levels a source's cases can have.
#pragma once

#include <vector>

#include "harness/generate/case_source.h"
#include "harness/generate/levels.h"

namespace attncheck {

// For each level, those that some spec had together with it. No rule says which pairs cannot exist, so this
// searches, and may overlook a pair that is hard to draw. It builds no tensor, and ignores the source's seed.
std::vector<LevelSet> possible_pairs(const CaseSource& source, const Levels& levels);

}  // namespace attncheck
