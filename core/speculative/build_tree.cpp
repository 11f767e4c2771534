#include "core/speculative/build_tree.h"

#include <algorithm>

#include "core/indices.h"
#include "core/speculative/tree_limits.h"

namespace attncheck {

BuildTreeArgs BuildTreeArgs::read(const Tensors& inputs, const Params& params) {
  Arguments in(inputs, params, {"parent_list", "selected_index", "seq_lens"}, {"topk", "mask_format"});
  BuildTreeArgs a;
  a.topk = required_size(in, "topk", 1, limits::kTreeBranches);
  a.mask_format = enum_named<MaskFormat>("mask_format", in.choice("mask_format", "full", kMaskFormatNames),
                                         kMaskFormatNames);
  a.seq_lens = in.tensor("seq_lens", kIndexTypes, {{"B"}});
  a.parent_list = in.tensor("parent_list", kIndexTypes, {{"B", a.batch()}, {"K(S-1)+1"}});
  a.selected_index = in.tensor("selected_index", kIndexTypes, {{"B", a.batch()}, {"n-1"}});
  const int64_t width = a.parent_list.shape[1];
  if (width > 0 && (width - 1) % a.topk != 0) {
    reject("parent_list has {}, but with topk {} it must have none, or 1 more than a multiple of {}",
           count_of(width, "column"), a.topk, a.topk);
  }
  expect_size("the number of requests", a.batch(), 0, limits::kRequests);
  expect_size("the number of nodes", a.nodes(), 1, limits::kTreeNodes);
  expect_size("the number of nodes in the batch", a.batch() * a.nodes(), 0, limits::kTokens);
  expect_size("the number of steps in parent_list", a.steps(), 1, limits::kTreeSteps);
  return a;
}

void BuildTreeArgs::check_values() const {
  total_length(seq_lens);
  const int64_t candidates = std::min<int64_t>(topk + (steps() - 1) * topk * topk, INT32_MAX);
  for (int64_t b = 0; b < batch(); ++b) {
    std::vector<int64_t> earlier;
    for (int64_t i = 0; i < nodes() - 1; ++i) {
      const int64_t candidate = checked_entry(selected_index, "a candidate", 0, candidates - 1, b, i);
      if (i > 0 && candidate <= earlier.back())
        reject("selected_index[{},{}] is {}, after {}, but must ascend", b, i, candidate, earlier.back());
      if (candidate >= topk) {
        const int64_t parent = parent_list.integer(b, candidate / topk);
        if (!std::binary_search(earlier.begin(), earlier.end(), parent)) {
          reject(
              "selected_index[{0},{1}] is candidate {2}, whose parent was not selected before it: "
              "parent_list[{0},{3}] is {4}",
              b, i, candidate, candidate / topk, parent);
        }
      }
      earlier.push_back(candidate);
    }
  }
}

std::vector<Output> BuildTreeArgs::outputs() const {
  const int64_t n = nodes();
  const Shape mask = mask_format == MaskFormat::full   ? Shape{n * (total_length(seq_lens) + batch() * n)}
                     : mask_format == MaskFormat::tree ? Shape{batch(), n, n}
                                                       : Shape{batch(), n, ceil_div(n, 8)};
  checked_bytes(DType::u8, mask);
  return {{"tree_mask", DType::u8, mask},
          {"positions", DType::i32, {batch() * n}},
          {"retrieve_index", DType::i32, {batch(), n}},
          {"next_token", DType::i32, {batch(), n}},
          {"next_sibling", DType::i32, {batch(), n}}};
}

}  // namespace attncheck
