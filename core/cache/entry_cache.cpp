#include "core/cache/entry_cache.h"

#include "core/cache/entry_scaling.h"
#include "core/error.h"
#include "core/limits.h"

namespace attncheck {
namespace {

PackedEntry packed_entry_named(const std::string& format, int64_t head_dim) {
  return {head_dim, 0, enum_named<CacheFormat>("cache_format", format, kCacheFormatNames)};
}

IndexForm index_form_named(const std::string& format) {
  return format == "mxfp4" ? IndexForm::mxfp4 : IndexForm::rows;
}

void read_packed_cache(EntryCache& cache, const Arguments& in) {
  if (cache.head_dim != PackedEntry::kV4Numbers) {
    reject("d is {}, but cache_format \"{}\" needs {}", cache.head_dim, cache.format,
           PackedEntry::kV4Numbers);
  }
  const PackedEntry entry = packed_entry_named(cache.format, cache.head_dim);
  cache.tensor = in.tensor("cache", {DType::u8}, {{"pages"}, {"P"}, {"bytes"}});
  entry.expect_fits(cache.tensor);
  cache.layout = entry;
  cache.page_size = cache.tensor.shape[1];
  cache.coded = entry.coded();
  cache.rule = scaling_of(entry.format);
}

void read_index_keys_cache(EntryCache& cache, Arguments& in) {
  const IndexCache keys = IndexCache::read(in, cache.head_dim, index_form_named(cache.format));
  cache.tensor = keys.bytes;
  cache.layout = keys;
  cache.page_size = keys.page_size;
  cache.coded = cache.head_dim;
  cache.rule = keys.form == IndexForm::mxfp4
                   ? BlockScaling::of_mxfp4()
                   : BlockScaling::of_indexer(dtype_named(cache.format), in.flag("pow2_scale", false));
  cache.rule.block = static_cast<int>(keys.block());
}

}  // namespace

std::optional<EntryCache> EntryCache::read(Arguments& in, const Params& params, int64_t head_dim) {
  EntryCache cache{.head_dim = head_dim};
  if (params.contains("cache_format")) {
    if (!in.has("cache")) reject("parameter 'cache_format' is given, but there is no input 'cache'");
    cache.format = in.choice("cache_format", "", kEntryFormatNames);
  }
  if (!takes_pow2_scale(cache.format) && params.contains("pow2_scale") && in.flag("pow2_scale", false))
    reject(R"(parameter 'pow2_scale' goes only with a cache_format of "e4m3fn" or "e4m3fnuz")");
  if (!in.has("cache")) return std::nullopt;
  if (cache.format == "bf16") {
    cache.tensor = in_context("without the parameter 'cache_format'", [&] {
      return in.tensor("cache", {DType::bf16}, {{"pages"}, {"P"}, {"d", head_dim}});
    });
    cache.page_size = cache.tensor.shape[1];
  } else if (is_packed(cache.format)) {
    read_packed_cache(cache, in);
  } else {
    read_index_keys_cache(cache, in);
  }
  expect_size("the page size of cache", cache.page_size, 1, limits::kTokens);
  return cache;
}

Tensor EntryCache::zeros(const std::string& format, int64_t pages, int64_t page_size, int64_t head_dim) {
  if (format == "bf16") return Tensor::zeros(DType::bf16, {pages, page_size, head_dim});
  if (is_packed(format))
    return Tensor::zeros(DType::u8, {pages, page_size, packed_entry_named(format, head_dim).bytes()});
  return IndexCache::zeros(pages, page_size, head_dim, index_form_named(format)).bytes;
}

EntryCache EntryCache::in(const Tensor& other) const {
  EntryCache moved = *this;
  moved.tensor = other;
  if (auto* keys = std::get_if<IndexCache>(&moved.layout)) keys->bytes = other;
  return moved;
}

EntryBytes EntryCache::at(int64_t slot) const {
  const auto bytes = [](std::byte* first, int64_t count) { return std::span(first, count); };
  if (const auto* entry = std::get_if<PackedEntry>(&layout)) {
    const PackedParts parts(*entry, tensor, slot);
    return {bytes(parts.codes.data, entry->code_bytes()), bytes(parts.scales.data, entry->scale_bytes()),
            bytes(parts.rope.data, entry->tail_bytes()),
            bytes(parts.scales.data + entry->scale_bytes(), entry->spare_bytes())};
  }
  if (const auto* keys = std::get_if<IndexCache>(&layout))
    return {bytes(keys->codes_at(slot), keys->code_width()),
            bytes(keys->scale_at(slot), keys->scale_width())};
  return {.tail = bytes(tensor.at(slot / page_size, slot % page_size), defined_bytes())};
}

}  // namespace attncheck
