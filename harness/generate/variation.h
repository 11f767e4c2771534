// A spec near another, for a search that goes on from the cases that it found useful.
#pragma once

#include "core/keyed_random.h"
#include "harness/generate/case_source.h"

namespace attncheck {

// See CaseSource::vary.
AnySpec variation_of(const AnySpec& parent, const CaseSource& source, KeyedRandom random);

}  // namespace attncheck
