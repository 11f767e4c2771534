#include "harness/ops/cache/slotted_caches.h"

namespace attncheck {

Tensor slot_view(const KvTensor& cache, int64_t slot) {
  const SplitAxis& column = cache.column;
  return {cache.given.dtype,
          {cache.heads, column.size / column.run, column.run},
          {cache.head_stride, column.run_stride, column.stride},
          cache.at({slot / cache.token.size, slot % cache.token.size}, 0),
          cache.given.owner,
          cache.given.name};
}

std::vector<SlottedCache> slotted_caches(const WriteKvCacheArgs& args) {
  std::vector<SlottedCache> caches;
  const auto add = [&](const KvTensor& tensor, KvPart part, bool swizzled) {
    caches.push_back({tensor.given.name, args.page_size(),
                      [layout = args.form().layout, part, swizzled](const Tensor& cache, int64_t slot) {
                        return std::vector{slot_view({cache, layout, part, swizzled}, slot)};
                      }});
  };
  add(args.k.cache.codes, KvPart::keys, false);
  add(args.v.cache.codes, KvPart::values, false);
  if (args.form().has_scales()) {
    add(*args.k.cache.scales, KvPart::keys, false);
    add(*args.v.cache.scales, KvPart::values, args.form().swizzle_v);
  }
  return caches;
}

std::vector<SlottedCache> slotted_caches(const WriteMlaCacheArgs& args) {
  const PackedEntry layout = args.entry();
  if (!layout.is_split()) return {SlottedCache::of_rows("kv_cache", args.page_size())};
  const auto both_parts = [layout](const Tensor& cache, int64_t slot) {
    const PackedParts entry(layout, cache, slot);
    const auto bytes = [](const Tensor& first, int64_t count) {
      return Tensor{DType::u8, {count}, {1}, first.data, {}, {}};
    };
    return std::vector{bytes(entry.codes, layout.code_bytes() + layout.tail_bytes()),
                       bytes(entry.scales, layout.scale_bytes() + layout.spare_bytes())};
  };
  return {{"kv_cache", args.page_size(), both_parts}};
}

}  // namespace attncheck
