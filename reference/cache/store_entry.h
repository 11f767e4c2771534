// The store of one packed MLA entry.
#pragma once

#include <algorithm>

#include "core/cache/entry_scaling.h"
#include "reference/codes.h"

namespace attncheck::reference {

// `numbers` are the entry's C+R, each of which fp32 holds exactly.
inline void store_entry(std::span<const double> numbers, const BlockScaling& rule, const PackedParts& entry) {
  const PackedEntry& layout = entry.layout;
  for (int64_t b = 0; b < layout.blocks(); ++b) {
    const int64_t first = b * layout.block();
    quantize_block(numbers.subspan(first, layout.block()), rule, entry.codes.at(rule.code_bytes(first)),
                   entry.scales.at(b));
  }
  entry.rope.write_row(entry.rope.data, numbers.data() + layout.coded());
  std::fill_n(entry.scales.data + layout.scale_bytes(), layout.spare_bytes(), std::byte{0});
}

}  // namespace attncheck::reference
