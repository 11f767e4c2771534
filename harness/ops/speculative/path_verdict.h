// Reads the path that a kernel took from its outputs. Whether it should have taken it is for the caller.
#pragma once

#include <functional>
#include <string_view>

#include "core/speculative/sampling.h"
#include "harness/types/verdict.h"
#include "reference/speculative/verify_greedy.h"

namespace attncheck {

// Fills in a request's path, or fails outputs that no decisions could have given.
using PathReader = std::function<Verdict(int64_t request, reference::Path& path)>;

PathReader tree_paths(const DraftTree& tree, int64_t vocab, const Tensors& actual);

PathReader chain_paths(const VerifyChainArgs& args, const Tensors& actual);

// The first failure among the steps of all paths, or else the first that is weak. `judge` is told how many
// drafts were accepted before.
Verdict judge_steps(
    int64_t batch, const PathReader& read,
    const std::function<Verdict(int64_t request, int64_t depth, const reference::Step&)>& judge);

// The outputs of a tree's verification, with -1 in `predict` off the paths.
Tensors on_paths(const Tensors& actual);

// Whether `token` is the argmax of the scores, once they are rounded to fp32 if they are `biased`.
bool may_be_argmax(const std::vector<double>& scores, int64_t token, bool biased);

// Whether every token may be, though there is a choice.
bool any_may_be_argmax(const std::vector<double>& scores, bool biased);

// Why a row is undecided, if rounding can put its scores in any order.
inline constexpr const char* kScoresTooClose =
    "all its scores lie within fp32 rounding of each other, so any choice would pass; scores that are "
    "further "
    "apart, or nearer to 0, would decide it";

}  // namespace attncheck
