// The part of a spec that every operation shares: poison, strides, far offsets and calls.
#pragma once

#include "harness/types/operation.h"
#include "harness/types/placement.h"

namespace attncheck {

// Adds poison, calls, strided and far_offsets to the schema. The operation's hooks decide the kinds of calls.
void add_placement_settings(Operation& operation, bool far_offsets_are_opt_in);

// A stride between pages that takes the later half of a cache past an offset, as when one allocation holds
// the pages of many layers. The cache keeps its few elements.
struct FarStride {
  int64_t offset = 0;  // 0 if the pages stay together
  bool in_bytes = false;

  bool operator==(const FarStride&) const = default;
};

struct PlacementSpec {
  Poison poison = Poison::nan;
  Calls calls = Calls::once;
  bool strided = false;
  int64_t far = 0;   // some elements lie past this offset, or 0
  int64_t turn = 0;  // picks the tensors that do
  FarStride far_stride;
  bool far_heads =
      false;  // the later heads of some tensors lie far, as in a view of [heads, tokens, channels]
  int64_t seed = 0;

  bool operator==(const PlacementSpec&) const = default;

  static PlacementSpec draw(Draw& draw, const DrawContext& context);
  std::vector<PlacementSpec> shrinks() const;

  // What the unused parts of an input hold, given the contract.
  Poison poison_for(const std::string& name, const Contract& contract) const;

  // The input `name`, with all of it unused so far.
  Tensor poisoned(const std::string& name, DType dtype, const Shape& shape, const Contract& contract) const;

  // Gives a finished case its placement.
  void apply(Case& c, const CaseInfo& info, const Contract& contract) const;
};

}  // namespace attncheck
