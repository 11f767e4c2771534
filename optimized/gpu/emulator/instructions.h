// The layer's primitives, emulated. Those that involve a warp need all of its lanes at the same call.
#pragma once

#include <cmath>
#include <cstring>

#include "optimized/gpu/emulator/counters.h"
#include "optimized/gpu/emulator/warp_instructions.h"
#include "optimized/gpu/portable_numbers.h"
#include "optimized/gpu/views.h"

namespace attncheck::gpu {

#ifdef GPU_AMD
inline constexpr emulator::Vendor kVendor = emulator::kAmd;
#else
inline constexpr emulator::Vendor kVendor = emulator::kNvidia;
#endif

inline int thread_id() { return emulator::position.thread & 1023; }  // the mask tells the compiler its range
inline int block_x() { return emulator::position.block[0]; }
inline int block_y() { return emulator::position.block[1]; }
inline int block_z() { return emulator::position.block[2]; }

// Every thread of the block must reach the same barrier. Nothing else orders accesses to shared memory.
inline void barrier(Site site = Site::current()) { emulator::barrier(site); }

// The block's kSharedBytes, which start as garbage.
template <class T>
Shared<T> shared_memory() {
  return Shared<T>(emulator::shared_base());
}

inline uint32_t shuffle_word(uint32_t value, int source_lane, Site site = Site::current()) {
  if (source_lane < 0 || source_lane >= kLanes) emulator::fail("shuffle from a lane outside the warp", site);
  emulator::ShuffleRegisters registers{value, source_lane, 0};
  emulator::converge(emulator::shuffle, &registers, site);
  return registers.result;
}

// Bit i is lane i's vote.
inline uint64_t ballot(bool vote, Site site = Site::current()) {
  emulator::BallotRegisters registers{vote, 0};
  emulator::converge(emulator::ballot, &registers, site);
  return registers.result;
}

// Results below 2^-126 may be flushed to zero.
inline float exp2(float x) { return x < -126 ? 0 : std::exp2(x); }
inline float log2(float x) { return std::log2(x); }
inline float tanh(float x) { return std::tanh(x); }

// Starts to copy 16 bytes, or to write zeros without reading if not `valid`. Other threads see them after
// this one has committed and waited, and then met them at a barrier.
template <class T, class U>
void copy_async(Shared<T> to, Global<U> from, bool valid, Site site = Site::current()) {
  emulator::start_copy(to.address(),
                       valid ? from.template checked<16, emulator::Access::read>(0, site) : nullptr, site);
}

// Closes a group of copies.
inline void commit_copies() { emulator::commit_copies(); }

// Waits for all of this thread's groups but the newest kPendingGroups.
template <int kPendingGroups>
void wait_copies(Site /*site*/ = Site::current()) {
  emulator::wait_copies(kPendingGroups);
}

template <class Registers, class A, class B>
Vector<float, 4> emulate_product(emulator::Instruction instruction, A a, B b, Vector<float, 4> c, Site site) {
  Registers registers;
  std::memcpy(registers.a, &a, sizeof a);
  std::memcpy(registers.b, &b, sizeof b);
  std::memcpy(registers.c, &c, sizeof c);
  if (emulator::settings.count && thread_id() % kLanes == 0) emulator::count_mma(site);
  emulator::converge(instruction, &registers, site);
  return bit_cast<Vector<float, 4>>(registers.c);
}

#ifdef GPU_NVIDIA

template <bool kTransposed, class T>
Words<4> ldmatrix_x4(Shared<T> row, Site site = Site::current()) {
  emulator::LdmatrixRegisters registers{row.template checked<16, emulator::Access::read>(0, site), {}};
  emulator::converge(emulator::ldmatrix_x4<kTransposed>, &registers, site);
  return bit_cast<Words<4>>(registers.result);
}

template <class T>
Vector<float, 4> mma_m16n8k16(Words<4> a, Words<2> b, Vector<float, 4> c, Site site = Site::current()) {
  return emulate_product<emulator::MmaRegisters>(emulator::mma_m16n8k16<std::is_same_v<T, BF16>>, a, b, c,
                                                 site);
}

#else

template <class T>
Vector<float, 4> mfma_16x16x16(Words<2> a, Words<2> b, Vector<float, 4> c, Site site = Site::current()) {
  return emulate_product<emulator::MfmaRegisters>(emulator::mfma_16x16x16<std::is_same_v<T, BF16>>, a, b, c,
                                                  site);
}

#endif

}  // namespace attncheck::gpu
