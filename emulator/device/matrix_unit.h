// How each card's matrix unit adds 16 products of fp16 or bf16 numbers to an fp32 accumulator.
// docs/internals/emulator.md gives the rules and their source.
#pragma once

#include <array>
#include <cstdint>

#include "emulator/device/architecture.h"

namespace attncheck::emulator {

inline constexpr int kDepth = 16;

// Products that a unit adds in one step.
constexpr int block_of(MatrixUnit unit) {
  return unit == MatrixUnit::hopper ? 16 : unit == MatrixUnit::cdna2 ? 4 : 8;
}

// The bits that a term keeps below the largest exponent of its step. CDNA2 aligns nothing.
constexpr int fraction_bits_of(MatrixUnit unit) { return unit == MatrixUnit::hopper ? 25 : 24; }

// The codes of one row of A or one column of B.
using Line = std::array<uint16_t, kDepth>;

// c + a·b, one term at a time. This is the definition.
float dot_product(MatrixUnit unit, bool bf16, const Line& a, const Line& b, float c);

// The codes of 16 lines. A word holds two neighbours along the depth.
struct alignas(32) Codes {
  uint32_t pairs[kDepth / 2][16];
};

using Floats8 = float __attribute__((vector_size(32)));

// sums[v][i][j] belongs to line i of x and line 8v + j of y.
using SumTile = Floats8[2][16];

// The bits of dot_product, on the host's vectors, for x's 16 lines and the first 8 * y_vectors lines of y.
void multiply_add(MatrixUnit unit, bool bf16, const Codes& x, const Codes& y, int y_vectors, SumTile& sums);

}  // namespace attncheck::emulator
