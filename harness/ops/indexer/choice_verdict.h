// The verdict on a choice of the k largest, whose scores are known exactly or as intervals.
#pragma once

#include <optional>

#include "core/indexer/topk.h"
#include "harness/types/contract.h"
#include "harness/types/verdict.h"

namespace attncheck {

// A row's choice is right if some scores inside the intervals make it the k largest. `scores` gives the rows
// and the centres. `radius` is float64 and of the shape of the logits; without it the scores are exact.
Verdict judge_choice(const TopkArgs& scores, const Tensor* radius, const Tensor& indices,
                     OpenGroup open_group = OpenGroup::next);

// The first request in which any choice would pass, though not every choice is right.
std::optional<int64_t> request_with_any_choice(const TopkArgs& scores, const Tensor& radius);

}  // namespace attncheck
