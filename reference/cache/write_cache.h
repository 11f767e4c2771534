// `write_kv_cache` and `write_mla_cache`. Both write into the caches that their arguments name.
#pragma once

#include "core/cache/write_cache.h"
#include "reference/cache/store_entry.h"

namespace attncheck::reference {

inline void write_head(const CachePart& part, Slot slot, int64_t head, std::vector<double> x) {
  const KvCache& cache = part.cache;
  if (!cache.scales) {
    if (part.scale) {
      const float scale = part.scale_of(head);
      for (double& number : x) number = static_cast<float>(number) / scale;
    }
    cache.codes.write(slot, head, x.data());  // which rounds, and saturates in FP8
    return;
  }
  const BlockScaling rule = part.scaling(head);
  const int64_t block = cache.block();
  for (int64_t b = 0; b < part.width() / block; ++b) {
    quantize_block(std::span(x).subspan(b * block, block), rule,
                   cache.codes.at(slot, head, rule.code_bytes(b * block)), cache.scales->at(slot, head, b));
  }
}

inline void write_part(const CachePart& part, const SlotMapping& mapping) {
  for (const auto [token, slot] : mapping.stores()) {
    for (int64_t head = 0; head < part.heads(); ++head) {
      write_head(part, {slot / part.page_size(), slot % part.page_size()}, head,
                 row_of(part.rows, part.rows.at(token, head)));
    }
  }
}

inline void write_kv_cache(const WriteKvCacheArgs& a) {
  write_part(a.k, a.mapping);
  write_part(a.v, a.mapping);
}

// A token's latent, and then its rotary numbers.
inline std::vector<double> entry_numbers(const WriteMlaCacheArgs& a, int64_t token) {
  std::vector<double> numbers(a.latent.shape[1] + a.k_rope.shape[1]);
  a.latent.read_row(a.latent.at(token), numbers.data());
  a.k_rope.read_row(a.k_rope.at(token), numbers.data() + a.latent.shape[1]);
  return numbers;
}

inline void write_mla_cache(const WriteMlaCacheArgs& a) {
  if (!a.packed()) {
    for (const CachePart& part : a.parts()) write_part(part, a.mapping);
    return;
  }
  for (const auto [token, slot] : a.mapping.stores())
    store_entry(entry_numbers(a, token), a.scaling, PackedParts(a.entry(), a.kv_cache, slot));
}

}  // namespace attncheck::reference
