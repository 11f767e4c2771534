// The draft trees of generated cases.
#pragma once

#include "core/speculative/draft_tree.h"
#include "harness/ops/speculative/rows_spec.h"

namespace attncheck {

// A case's trees. With own coins they are all alike, so only the first so many `requests` are looked at.
struct TreeArgs {
  DraftTree tree;
  int64_t requests = 0;
};

struct TreeSpec {
  int64_t nodes = 1;
  int64_t steps = 1;
  bool branching = false;
  bool duplicate_siblings = false;
  bool unordered_links = false;
  bool shuffled_index = false;
  bool padding = false;

  bool operator==(const TreeSpec&) const = default;

  static SettingRows<TreeSpec, TreeArgs> settings();
  static std::string describe(const DraftTree& tree);

  static TreeSpec draw(Draw& d, int64_t most_nodes, int64_t vocab);
  std::vector<TreeSpec> shrinks() const;

  // Adds the four tables and `steps` to the case, for rows.batch requests.
  DraftTree build(Case& c, const RowsSpec& rows, const Contract& contract) const;
  Tensor retrieve_index(const RowsSpec& rows) const;
};

// The tokens of a node's children.
std::vector<int64_t> drafted_tokens(const DraftTree& tree, int64_t request, int64_t node);

}  // namespace attncheck
