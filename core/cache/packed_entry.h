// The bytes of one token in a packed MLA cache: codes, a scale for each block of them, and a tail of bf16
// numbers, all little-endian. A number is its code times its block's scale. docs/operations/mla.md has the
// four formats.
#pragma once

#include <cstdint>

#include "core/arguments.h"

namespace attncheck {

enum class CacheFormat : uint8_t { v32, v4, v41, v41_fp4 };
inline const Names kCacheFormatNames{"v32", "v4", "v41", "v41_fp4"};

inline const std::string& name_of(CacheFormat format) {
  return kCacheFormatNames[static_cast<size_t>(format)];
}

// The parameter `name`, which is filled in only if it is given.
CacheFormat read_cache_format(Arguments& in, const Params& params, const std::string& name = "cache_format",
                              CacheFormat otherwise = CacheFormat::v32);

// In bytes from the start of a page: entry i has its codes at i * entry_stride, its tail `tail_offset` after
// those, and its scales at scales_offset + i * scales_stride.
struct EntryOffsets {
  int64_t entry_stride = 0;
  int64_t tail_offset = 0;
  int64_t scales_offset = 0;
  int64_t scales_stride = 0;
};

struct PackedEntry {
  // Of "v32" alone.
  static constexpr int64_t kBlock = 128;
  static constexpr DType kCode = DType::e4m3fn;
  static constexpr DType kScale = DType::f32;

  static constexpr DType kRope = DType::bf16;  // the tail's type
  static constexpr int64_t kV4Numbers = 512;   // C in every format but "v32"
  static constexpr int64_t kV4Tail = 64;

  int64_t latent_dim;  // C
  int64_t rope_dim;    // R
  CacheFormat format = CacheFormat::v32;

  // u8 stands for e2m1 among codes, and for e8m0 among scales.
  constexpr DType code_type() const { return format == CacheFormat::v41_fp4 ? DType::u8 : kCode; }
  constexpr DType scale_type() const {
    if (format == CacheFormat::v32) return kScale;
    return format == CacheFormat::v41_fp4 ? DType::e4m3fn : DType::u8;
  }
  // The codes that share a scale.
  constexpr int64_t block() const {
    constexpr int64_t kBlocks[] = {kBlock, 64, 32, 16};
    return kBlocks[static_cast<size_t>(format)];
  }

  // A page holds all its entries' codes and tails, and then all their scales, each with one spare byte. Such
  // a page is contiguous, so an operation names its cache in CaseInfo::whole_pages.
  constexpr bool is_split() const { return format == CacheFormat::v4; }

  // Of the C+R numbers, the first coded() are codes and the other tail() are bf16.
  constexpr int64_t coded() const { return format == CacheFormat::v4 ? latent_dim - kV4Tail : latent_dim; }
  constexpr int64_t tail() const { return latent_dim + rope_dim - coded(); }
  constexpr int64_t blocks() const { return coded() / block(); }

  constexpr int64_t code_bytes() const { return code_type() == DType::u8 ? coded() / 2 : coded(); }
  constexpr int64_t scale_bytes() const { return blocks() * size_of(scale_type()); }
  constexpr int64_t spare_bytes() const { return is_split() ? 1 : 0; }  // right after the scales
  constexpr int64_t tail_bytes() const { return tail() * size_of(kRope); }
  constexpr int64_t bytes() const { return code_bytes() + scale_bytes() + spare_bytes() + tail_bytes(); }

  // In bytes from the start of an entry that is not split.
  constexpr int64_t scales_offset() const { return code_bytes(); }
  constexpr int64_t rope_offset() const { return code_bytes() + scale_bytes(); }

  EntryOffsets offsets_in(const Tensor& cache) const;

  // Rejects C, R and a cache [pages,P,bytes] that do not fit the format, which the parameter `name` gave.
  // "v32" also stands for a plain cache, of which nothing is checked.
  void expect_fits(const Tensor& cache, std::string_view name = "cache_format") const;
};

static_assert(PackedEntry{512, 64}.bytes() == 656);
static_assert(PackedEntry{512, 0, CacheFormat::v4}.bytes() == 584);
static_assert(PackedEntry{512, 0, CacheFormat::v41}.bytes() == 528);
static_assert(PackedEntry{512, 0, CacheFormat::v41_fp4}.bytes() == 288);

// The three parts of one packed entry, as views, and their decoder.
struct PackedParts {
  PackedEntry layout;
  Tensor codes;   // [code_bytes()] of code_type()
  Tensor scales;  // [blocks()] of scale_type()
  Tensor rope;    // [tail()]

  PackedParts(const PackedEntry& of, const Tensor& cache, int64_t slot);
  PackedParts(const PackedEntry& of, std::byte* entry);  // one that is not split, or is alone in its page

  double scale(int64_t block) const;
  void set_scale(int64_t block, double value) const;  // rounds it; an e8m0 scale must be a power of two

  // Both write C+R numbers: the codes' values or their products with the scales, and then the tail.
  void read_unscaled(double* numbers) const;
  void decode(double* numbers) const;

 private:
  PackedParts(const PackedEntry& of, std::byte* page, const EntryOffsets& offsets, int64_t row);
};

}  // namespace attncheck
