// A cache of `sparse_mla`, with each token's list of its slots.
#pragma once

#include <optional>

#include "core/cache/packed_entry.h"

namespace attncheck {

// What one cache's inputs and parameter are called.
struct ListNames {
  const char* cache;
  const char* indices;
  const char* length;
  const char* format;
};

inline constexpr ListNames kFirstList{"kv_cache", "indices", "topk_length", "cache_format"};
inline constexpr ListNames kExtraList{"extra_cache", "extra_indices", "extra_length", "extra_format"};

struct ListedCache {
  ListNames names = kFirstList;
  Tensor kv_cache;                    // [pages,P,C+R], or [pages,P,bytes] if packed
  Tensor indices;                     // [T,k]
  std::optional<Tensor> topk_length;  // [T]
  PackedEntry packing{};              // a plain cache has only its C and R

  // Checks types and shapes, and reads no elements.
  void read_list(const Arguments& in, const DTypes& cache_types, int64_t tokens);
  void check_list() const;

  int64_t page_size() const { return kv_cache.shape[1]; }
  int64_t slots() const { return kv_cache.shape[0] * page_size(); }
  int64_t topk() const { return indices.shape[1]; }
  bool is_packed() const { return kv_cache.dtype == DType::u8; }
  PackedEntry layout() const { return packing; }

  // How many entries of a token's list count. It reads an element.
  int64_t listed(int64_t token) const { return topk_length ? topk_length->integer(token) : topk(); }

  // The slot's row of the cache. A packed entry need not lie there: parts() finds it.
  std::byte* entry(int64_t slot) const { return kv_cache.at(slot / page_size(), slot % page_size()); }
  PackedParts parts(int64_t slot) const { return {packing, kv_cache, slot}; }

  void read_entry(int64_t slot, double* numbers) const;  // its C+R numbers
};

}  // namespace attncheck
