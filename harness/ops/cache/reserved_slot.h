// The reserved slot of the operations that store tokens: its setting, its draw, and its hypothesis.
#pragma once

#include <vector>

#include "core/case_file.h"
#include "harness/diagnose/hypothesis_tester.h"
#include "harness/generate/draw.h"
#include "harness/judge/code_verdict.h"

namespace attncheck {

Setting reserved_slot_setting();
int64_t draw_reserved_slot(Draw& draw);

// Views of a case's caches as [pages,P,...].
using SlotViews = std::vector<Tensor> (*)(const Case&);

// Fits if padding goes to the reserved slot, and the outputs are right but for that slot.
void reserved_slot_hypothesis(HypothesisTester& tester, SlotViews views_of);
void reserved_slot_hypothesis(HypothesisTester& tester, const std::vector<SlottedCache>& caches);

}  // namespace attncheck
