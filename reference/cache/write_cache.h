// `write_kv_cache` and `write_mla_cache`. Both write into the caches that their arguments name.
#pragma once

#include "core/cache/write_cache.h"
#include "reference/codes.h"

namespace attncheck::reference {

inline float scale_of(const CachePart& part, int64_t head) {
  return part.scale ? static_cast<float>(part.scale->real(head)) : 1;
}

inline void write_part(const CachePart& part, const SlotMapping& mapping) {
  for (const auto [token, slot] : mapping.stores()) {
    for (int64_t head = 0; head < part.heads(); ++head) {
      const std::vector<double> x = row_of(part.rows, part.rows.at(token, head));
      std::byte* target = part.cache.at(slot / part.page_size(), slot % part.page_size(), head);
      if (is_fp8(part.cache.dtype)) {
        store_codes(x, scale_of(part, head), part.cache.dtype, target);
      } else {
        part.cache.write_row(target, x.data());
      }
    }
  }
}

inline void write_kv_cache(const WriteKvCacheArgs& a) {
  write_part(a.k, a.mapping);
  write_part(a.v, a.mapping);
}

inline void write_mla_cache(const WriteMlaCacheArgs& a) {
  if (!a.packed()) {
    for (const CachePart& part : a.parts()) write_part(part, a.mapping);
    return;
  }
  constexpr int64_t kBlock = PackedEntry::kBlock;
  const PackedEntry layout = a.entry();
  for (const auto [token, slot] : a.mapping.stores()) {
    const PackedParts entry(layout, a.kv_cache.at(slot / a.page_size(), slot % a.page_size()));
    const std::vector<double> latent = row_of(a.latent, a.latent.at(token));
    for (int64_t b = 0; b < layout.blocks(); ++b) {
      quantize_block(std::span(latent).subspan(b * kBlock, kBlock), a.scaling, entry.codes.at(b * kBlock),
                     entry.scales.at(b));
    }
    entry.rope.write_row(entry.rope.data, row_of(a.k_rope, a.k_rope.at(token)).data());
  }
}

}  // namespace attncheck::reference
