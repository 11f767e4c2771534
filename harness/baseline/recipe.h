// A case in a few kilobytes: its parameters, placement and index tensors, and how to fill its large tensors.
// docs/internals/baselines.md has the format.
#pragma once

#include <optional>

#include "core/json.h"
#include "harness/generate/case_source.h"

namespace attncheck::baseline {

// Gives the same bits in every release. Rejects a recipe that is not well formed.
Case case_from_recipe(const std::string& op, const Json& recipe);

// A recipe for a case like the source's case of this index, with ordinary values. Nothing, if that case has
// nothing to compute, or if no recipe for it is both short and inside the contract.
std::optional<Json> draw_recipe(const CaseSource& source, int64_t index);

}  // namespace attncheck::baseline
