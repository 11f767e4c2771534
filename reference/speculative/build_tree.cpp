#include "reference/speculative/build_tree.h"

#include "reference/exact.h"

namespace attncheck::reference {
namespace {

// The root's is -1.
std::vector<int64_t> parents_of(const BuildTreeArgs& a, int64_t b) {
  std::vector<int64_t> parents{-1};
  std::map<int64_t, int64_t> node_of;
  for (int64_t m = 1; m < a.nodes(); ++m) {
    const int64_t candidate = a.selected_index.integer(b, m - 1);
    parents.push_back(candidate < a.topk ? 0 : node_of.at(a.parent_list.integer(b, candidate / a.topk)));
    node_of[candidate] = m;
  }
  return parents;
}

// The rows of request b's mask, without the prefix. In a full mask, the prefix is filled in on the way.
Tensor tree_part(const BuildTreeArgs& a, const Tensor& mask, int64_t b, int64_t& used) {
  if (a.mask_format != MaskFormat::full) return mask.select(0, b);
  const int64_t n = a.nodes();
  const int64_t length = a.seq_lens.integer(b);
  const Tensor rows = mask.slice(0, used, used + n * (length + n)).reshaped({n, length + n});
  used += rows.numel();
  for (int64_t m = 0; m < n; ++m) rows.select(0, m).slice(0, 0, length).fill(1);
  return rows.slice(1, length, length + n);
}

}  // namespace

Tensors build_tree(const BuildTreeArgs& a) {
  Tensors out = blank_outputs(a.outputs());
  const int64_t n = a.nodes();
  const int64_t per_byte = a.mask_format == MaskFormat::bits ? 8 : 1;
  int64_t used = 0;
  for (int64_t b = 0; b < a.batch(); ++b) {
    const std::vector<int64_t> parent = parents_of(a, b);
    const Tensor mask = tree_part(a, out["tree_mask"], b, used);
    for (int64_t m = 0; m < n; ++m) {
      int64_t depth = -1;
      for (int64_t j = m; j >= 0; j = parent[j], ++depth)
        put(mask, mask.integer(m, j / per_byte) | 1 << j % per_byte, m, j / per_byte);
      put(out["positions"], a.seq_lens.integer(b) + depth, b * n + m);
      put(out["retrieve_index"], b * n + m, b, m);
    }
    // From the highest node down, each goes to the front of its parent's list of children.
    for (int64_t m = n - 1; m > 0; --m) {
      put(out["next_sibling"], out["next_token"].integer(b, parent[m]), b, m);
      put(out["next_token"], m, b, parent[m]);
    }
  }
  return out;
}

}  // namespace attncheck::reference
