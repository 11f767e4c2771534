// Greedy verification, and the walk down a draft tree that it shares with sampling.
#pragma once

#include <functional>
#include <vector>

#include "core/speculative/draft_tree.h"

namespace attncheck::reference {

// One emitted token.
struct Step {
  int64_t node = 0;  // whose row of the target gave it; in a chain, the position
  int64_t token = 0;
  int64_t next = -1;  // the draft that was accepted; -1 for the final token
};
using Path = std::vector<Step>;  // a request's

// `decide` is given a node and the children to try there: none, once `steps` have been accepted.
Path walk(const DraftTree& tree, int64_t request,
          const std::function<Step(int64_t node, const std::vector<int64_t>& children)>& decide);

// `predict`, `accept_index` and `accept_length`.
Tensors tree_outputs(const DraftTree& tree, const std::function<Path(int64_t request)>& path_of);

// The lowest among equals.
int64_t argmax(const std::vector<double>& scores);

Tensors verify_greedy(const VerifyGreedyArgs& args);

}  // namespace attncheck::reference
