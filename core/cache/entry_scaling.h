// The rule by which each format of packed MLA entries is quantized.
#pragma once

#include "core/block_scaling.h"
#include "core/cache/packed_entry.h"

namespace attncheck {

// `pow2` is a choice in "v32" alone.
constexpr BlockScaling scaling_of(CacheFormat format, bool pow2 = false) {
  switch (format) {
    case CacheFormat::v4: return BlockScaling::of_v4();
    case CacheFormat::v41: return BlockScaling::of_v41();
    case CacheFormat::v41_fp4: return BlockScaling::of_v41_fp4();
    default: return BlockScaling::of_packed_entry(pow2);
  }
}

}  // namespace attncheck
