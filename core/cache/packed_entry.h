// The bytes of one token in a packed MLA cache: C e4m3fn codes, C/128 fp32 scales, then R bf16 numbers, all
// little-endian. Latent number i is code i times scale i/128. At real sizes an entry is 656 bytes.
#pragma once

#include <cstdint>

#include "core/tensor.h"

namespace attncheck {

struct PackedEntry {
  static constexpr int64_t kBlock = 128;  // codes that share a scale
  static constexpr DType kCode = DType::e4m3fn;
  static constexpr DType kScale = DType::f32;
  static constexpr DType kRope = DType::bf16;

  int64_t latent_dim;  // C, a multiple of kBlock
  int64_t rope_dim;    // R

  constexpr int64_t blocks() const { return latent_dim / kBlock; }

  // In bytes from the start of the entry, where the codes are.
  constexpr int64_t scales_offset() const { return latent_dim * size_of(kCode); }
  constexpr int64_t rope_offset() const { return scales_offset() + blocks() * size_of(kScale); }
  constexpr int64_t bytes() const { return rope_offset() + rope_dim * size_of(kRope); }
};

static_assert(PackedEntry{512, 64}.bytes() == 656);

// The three parts of one packed entry, as views.
struct PackedParts {
  Tensor codes;   // [C]
  Tensor scales;  // [C/128]
  Tensor rope;    // [R]

  PackedParts(const PackedEntry& layout, std::byte* entry)
      : codes{PackedEntry::kCode, {layout.latent_dim}, {1}, entry, {}, "codes"},
        scales{PackedEntry::kScale, {layout.blocks()}, {1}, entry + layout.scales_offset(), {}, "scales"},
        rope{PackedEntry::kRope, {layout.rope_dim}, {1}, entry + layout.rope_offset(), {}, "rope"} {}
};

}  // namespace attncheck
