// The arguments of `build_tree`; docs/operations/speculative.md defines it.
#pragma once

#include "core/arguments.h"

namespace attncheck {

enum class MaskFormat : uint8_t { full, tree, bits };
inline const Names kMaskFormatNames{"full", "tree", "bits"};
inline const std::string& name_of(MaskFormat format) { return kMaskFormatNames[static_cast<size_t>(format)]; }

struct BuildTreeArgs {
  Tensor parent_list;     // [B,K(S-1)+1], or [B,0]
  Tensor selected_index;  // [B,n-1]
  Tensor seq_lens;        // [B]
  int64_t topk = 1;
  MaskFormat mask_format = MaskFormat::full;

  static BuildTreeArgs read(const Tensors& inputs, const Params& params);
  void check_values() const;
  std::vector<Output> outputs() const;  // reads seq_lens, on which a full mask's length depends

  int64_t batch() const { return seq_lens.shape[0]; }
  int64_t nodes() const { return selected_index.shape[1] + 1; }
  int64_t steps() const { return parent_list.shape[1] == 0 ? 1 : (parent_list.shape[1] - 1) / topk + 1; }
};

}  // namespace attncheck
