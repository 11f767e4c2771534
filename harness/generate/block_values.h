// Values on their way into codes, placed where a conversion goes wrong.
#pragma once

#include <span>

#include "core/block_scaling.h"
#include "core/keyed_random.h"
#include "harness/generate/setting_rows.h"

namespace attncheck {

enum class BlockFamily : uint8_t { normal, ties, wide, zeros, tiny, powers };
inline const Names kBlockFamilyNames{"normal", "ties", "wide", "zeros", "tiny", "powers"};

struct BlockValues {
  BlockFamily family = BlockFamily::normal;
  DType dtype = DType::bf16;  // of the values

  bool operator==(const BlockValues&) const = default;

  // The last three families are about a block's own scale, and need `own_scales`.
  static SettingRows<BlockValues, Tensor> settings(bool own_scales = true);  // read from the values
  static BlockValues draw(Draw& draw, bool own_scales);
  std::vector<BlockValues> shrinks() const;

  // A block that gets its scale by `rule`.
  void fill(std::span<double> block, const BlockScaling& rule, KeyedRandom random) const;

  // A scale to be given to a kernel, and numbers that will be divided by it.
  double given_scale(KeyedRandom random) const;
  void fill(std::span<double> row, DType format, double scale, KeyedRandom random) const;
};

}  // namespace attncheck
