// The part of a spec that every operation shares: poison, strides, far offsets and calls.
#pragma once

#include <functional>

#include "harness/types/operation.h"
#include "harness/types/placement.h"

namespace attncheck {

// An operation's settings, with those of placement added.
Settings with_placement_settings(Settings settings, const Names& calls);

struct PlacementSpec {
  Poison poison = Poison::nan;
  Calls calls = Calls::once;
  bool strided = false;
  int64_t far = 0;   // some elements lie past this offset, or 0
  int64_t turn = 0;  // picks the tensors that do
  int64_t seed = 0;

  bool operator==(const PlacementSpec&) const = default;

  static PlacementSpec draw(Draw& draw, const DrawContext& context);
  std::vector<PlacementSpec> shrinks() const;
  SettingValues setting_values() const;

  // What the unused parts of an input hold, given the contract.
  Poison poison_for(const std::string& name, const Contract& contract) const;

  struct Roles {
    Names permutable;        // tensors whose last axis may be strided too
    std::vector<Names> far;  // groups that take turns to go far: the caches by page, others by their stride
  };

  // Gives a finished case its placement.
  void apply(Case& c, const CaseInfo& info, const Roles& roles, const Contract& contract) const;
};

}  // namespace attncheck
