// Values on their way into FP8, placed where a conversion goes wrong.
#pragma once

#include <span>

#include "core/block_scaling.h"
#include "core/keyed_random.h"
#include "harness/generate/generator.h"
#include "harness/generate/placement_spec.h"

namespace attncheck {

enum class BlockFamily : uint8_t { normal, ties, wide, zeros, tiny, powers };
inline const Names kBlockFamilyNames{"normal", "ties", "wide", "zeros", "tiny", "powers"};

struct BlockValues {
  BlockFamily family = BlockFamily::normal;
  DType dtype = DType::bf16;  // of the values

  bool operator==(const BlockValues&) const = default;

  // The last three families are about a block's own scale, and need `own_scales`.
  static Settings settings(bool own_scales);
  static BlockValues draw(Draw& draw, bool own_scales);
  SettingValues setting_values(const PlacementSpec& placement) const;

  // A block that gets its scale by `rule`.
  void fill(std::span<double> block, const BlockScaling& rule, KeyedRandom random) const;

  // A scale to be given to a kernel, and numbers that will be divided by it.
  double given_scale(KeyedRandom random) const;
  void fill(std::span<double> row, DType format, double scale, KeyedRandom random) const;
};

// The last steps of a spec that has `values` and `placement`.
template <class Spec>
void shrink_values(Shrinks<Spec>& shrinks, const Spec& spec) {
  shrinks.change([](Spec& s) { s.values.family = BlockFamily::normal; });
  shrinks.change([](Spec& s) { s.values.dtype = DType::bf16; });
  for (const PlacementSpec& simpler : spec.placement.shrinks()) shrinks.set(&Spec::placement, simpler);
}

}  // namespace attncheck
