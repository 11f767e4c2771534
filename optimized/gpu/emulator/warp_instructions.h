// Instructions that involve a whole warp. Each takes one of these register structs from every lane.
#pragma once

#include <cstdint>
#include <span>

namespace attncheck::gpu::emulator {

using Lanes = std::span<void* const>;

struct ShuffleRegisters {
  uint32_t value;
  int source_lane;
  uint32_t result;
};
void shuffle(Lanes lanes);

struct BallotRegisters {
  bool vote;
  uint64_t result;
};
void ballot(Lanes lanes);

struct LdmatrixRegisters {
  const void* row;  // 16 bytes
  uint16_t result[8];
};
template <bool kTransposed>
void ldmatrix_x4(Lanes lanes);

struct MmaRegisters {
  uint16_t a[8];
  uint16_t b[4];
  float c[4];
};
template <bool kBf16>
void mma_m16n8k16(Lanes lanes);

struct MfmaRegisters {
  uint16_t a[4];
  uint16_t b[4];
  float c[4];
};
template <bool kBf16>
void mfma_16x16x16(Lanes lanes);

}  // namespace attncheck::gpu::emulator
