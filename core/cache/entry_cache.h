// The cache that `compress_kv` stores its entries in. Each format is that of another operation's cache.
#pragma once

#include <array>
#include <span>
#include <variant>

#include "core/block_scaling.h"
#include "core/cache/packed_entry.h"
#include "core/indexer/index_cache.h"

namespace attncheck {

inline const Names kEntryFormatNames{"v4", "v41", "v41_fp4", "e4m3fn", "e4m3fnuz", "mxfp4"};

// One entry's bytes. A part that the format lacks is empty.
struct EntryBytes {
  std::span<std::byte> codes;
  std::span<std::byte> scales;
  std::span<std::byte> tail;  // bf16
  std::span<std::byte> spare;

  std::array<std::span<std::byte>, 3> defined() const { return {codes, scales, tail}; }
};

struct EntryCache {
  Tensor tensor;
  std::string format = "bf16";  // or the parameter `cache_format`
  std::variant<std::monostate, PackedEntry, IndexCache> layout;
  int64_t page_size = 1;
  int64_t head_dim = 0;
  int64_t coded = 0;  // an entry's first numbers are codes in blocks, and the others are bf16
  BlockScaling rule;

  // The input `cache` with its parameters, which are filled in only if they apply.
  static std::optional<EntryCache> read(Arguments& in, const Params& params, int64_t head_dim);

  // `format` is "bf16" or one of kEntryFormatNames.
  static Tensor zeros(const std::string& format, int64_t pages, int64_t page_size, int64_t head_dim);
  static bool is_packed(const std::string& format) { return contains(kCacheFormatNames, format); }
  static bool takes_pow2_scale(const std::string& format) { return format.starts_with("e4m3"); }

  int64_t blocks() const { return coded == 0 ? 0 : coded / rule.block; }
  int64_t defined_bytes() const {
    return rule.code_bytes(coded) + blocks() * rule.scale_bytes() + (head_dim - coded) * size_of(DType::bf16);
  }

  // The same layout over other memory, which must be compact.
  EntryCache in(const Tensor& other) const;

  // Of a compact cache on the host.
  EntryBytes at(int64_t slot) const;
};

}  // namespace attncheck
