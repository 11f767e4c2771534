// The operands of warp instructions.
#pragma once

#include <array>
#include <cstdint>

#include "emulator/device/architecture.h"

namespace attncheck::emulator {

// Bit i is set if lane i takes part.
using LaneMask = uint64_t;

constexpr LaneMask whole_warp(const Vendor& vendor) { return ~LaneMask{0} >> (kMostLanes - vendor.lanes); }
constexpr bool has_lane(LaneMask mask, int lane) { return (mask >> lane & 1U) != 0; }

// A value for each lane. NVIDIA's warps use the first 32.
template <class T>
using Lanes = std::array<T, kMostLanes>;

// Four 32-bit registers of one lane, as bits.
using Fragment = uint32_t __attribute__((vector_size(16)));

}  // namespace attncheck::emulator
