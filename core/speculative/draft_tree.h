// The linked tree of draft tokens that `verify_greedy` and `verify_sampling` walk.
#pragma once

#include <vector>

#include "core/speculative/target_probs.h"

namespace attncheck {

// Rejects the token at [request, index] if it is not in the vocabulary.
void expect_token(const Tensor& tokens, int64_t request, int64_t index, int64_t vocab);

struct DraftTree {
  Tensor candidates;      // [B,n]
  Tensor retrieve_index;  // [B,n]
  Tensor next_token;      // [B,n]
  Tensor next_sibling;    // [B,n]
  int64_t steps = 0;

  static DraftTree read(Arguments& in, int64_t batch, int64_t nodes);
  std::vector<Output> outputs() const;

  int64_t batch() const { return candidates.shape[0]; }
  int64_t nodes() const { return candidates.shape[1]; }

  // The rest read elements, so they are for the host.
  void check_retrieve_index() const;
  void check_request(int64_t request, int64_t vocab) const;

  // These need a request that has been checked. A node that no link reaches is padding.
  std::vector<int64_t> children(int64_t request, int64_t node) const;  // in link order
  std::vector<int64_t> linked(int64_t request) const;  // the root first; parents before children
};

struct VerifyGreedyArgs {
  TargetLogits target;
  DraftTree tree;
  Params params;  // with defaults filled in

  static VerifyGreedyArgs read(const Tensors& inputs, const Params& params);
  void check_values() const;
  std::vector<Output> outputs() const { return tree.outputs(); }
};

}  // namespace attncheck
