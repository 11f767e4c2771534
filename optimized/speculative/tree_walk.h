// The walk down a draft tree. Every thread of the team makes the same walk, and the first one writes it.
#pragma once

#include "core/speculative/draft_tree.h"
#include "optimized/common/call.h"
#include "optimized/common/tensors.h"

namespace attncheck::optimized {

struct TreeWalk {
  // What is emitted at a node, and the child to go on to, or -1.
  struct Move {
    int token;
    int child;
  };

  Indices candidates;
  Indices retrieve_index;
  Indices next_token;
  Indices next_sibling;
  Table<int32_t> predict;
  Table<int32_t> accept_index;
  Table<int32_t> accept_length;
  int nodes;
  int steps;

  TreeWalk(const DraftTree& tree, const Call& call)
      : candidates(tree.candidates),
        retrieve_index(tree.retrieve_index),
        next_token(tree.next_token),
        next_sibling(tree.next_sibling),
        predict(call.outputs.at("predict")),
        accept_index(call.outputs.at("accept_index")),
        accept_length(call.outputs.at("accept_length")),
        nodes(static_cast<int>(tree.nodes())),
        steps(static_cast<int>(tree.steps)) {}

  // Of `child` and its later siblings, the first whose token is `wanted`, or -1. It ends even if links cycle.
  template <class Wanted>
  GPU_DEVICE int find_sibling(int request, int child, Wanted wanted) const {
    for (int tried = 0; tried < nodes && child >= 0 && child < nodes; ++tried) {
      if (wanted(candidates(request, child))) return child;
      child = next_sibling(request, child);
    }
    return -1;
  }

  // decide(node, first child to try or -1) gives a Move.
  template <class Members, class Decide>
  GPU_DEVICE void run(int request, Decide decide) const {
    for (int node = Members::rank(); node < nodes; node += Members::kSize)
      predict.data.store(predict.offset(retrieve_index(request, node)), int32_t{-1});
    Members::meet();

    int emitted = 0;
    for (int node = 0; node >= 0; ++emitted) {
      const Move move = decide(node, emitted < steps ? next_token(request, node) : -1);
      if (Members::rank() == 0) {
        const int32_t index = retrieve_index(request, node);
        predict.data.store(predict.offset(index), move.token);
        accept_index.data.store(accept_index.offset(request, emitted), index);
      }
      node = move.child;
    }

    if (Members::rank() == 0) accept_length.data.store(accept_length.offset(request), emitted - 1);
    for (int column = emitted + Members::rank(); column <= steps; column += Members::kSize)
      accept_index.data.store(accept_index.offset(request, column), int32_t{-1});
  }
};

}  // namespace attncheck::optimized
