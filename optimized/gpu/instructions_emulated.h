// The layer's primitives, emulated. Those that involve a warp need all of its lanes at the same call.
#pragma once

#include <cmath>

#include "optimized/gpu/portable_numbers.h"
#include "optimized/gpu/views.h"

namespace attncheck::gpu {

#ifdef GPU_AMD
inline constexpr emulator::Architecture kArchitecture = emulator::kGfx942;
#else
// It has the least shared memory of any from sm_80 on.
inline constexpr emulator::Architecture kArchitecture = emulator::kSm86;
#endif

// The mask tells the compiler its range.
inline int thread_id() { return emulator::source::running.thread & 1023; }
inline int block_x() { return emulator::source::running.block[0]; }
inline int block_y() { return emulator::source::running.block[1]; }
inline int block_z() { return emulator::source::running.block[2]; }

// Every thread of the block must reach the same barrier. Nothing else orders accesses to shared memory.
inline void barrier(Site site = Site::current()) { emulator::source::barrier(site); }

// The block's kSharedBytes, which start as garbage.
template <class T>
Shared<T> shared_memory() {
  return Shared<T>(emulator::source::running.shared_memory);
}

inline uint32_t shuffle_word(uint32_t value, int source_lane, Site site = Site::current()) {
  return emulator::source::shuffle(value, source_lane, site);
}

// Tells the compiler that every lane of the warp has this value, so that no branch on it diverges. Every lane
// must take part.
inline int uniform(int value, Site site = Site::current()) { return emulator::source::uniform(value, site); }

// Bit i is lane i's vote.
inline uint64_t ballot(bool vote, Site site = Site::current()) {
  return emulator::source::ballot(vote, site);
}

// One instruction, where max takes two. `a` must not be NaN; a NaN in `b` is passed over.
inline float larger(float a, float b) { return max(a, b); }

// Results below 2^-126 may be flushed to zero.
inline float exp2(float x) { return x < -126 ? 0 : std::exp2(x); }
inline float log2(float x) { return std::log2(x); }
inline float tanh(float x) { return std::tanh(x); }

// Closes a group of copies.
inline void commit_copies() { emulator::source::commit_copies(); }

// Waits for all of this thread's groups but the newest kPendingGroups.
template <int kPendingGroups>
void wait_copies(Site /*site*/ = Site::current()) {
  emulator::source::wait_copies(kPendingGroups);
}

#ifdef GPU_NVIDIA

// Starts to copy 16 bytes, or to write zeros without reading if not `valid`. Other threads see them after
// this one has committed and waited, and then met them at a barrier.
template <class T, class U>
void copy_async(Shared<T> to, Global<U> from, bool valid, Site site = Site::current()) {
  emulator::source::start_copy(to.address(), from.buffer(), from.address(), valid, site);
}

template <bool kTransposed, class T>
Words<4> ldmatrix_x4(Shared<T> row, Site site = Site::current()) {
  return __builtin_bit_cast(Words<4>, emulator::source::ldmatrix_x4<kTransposed>(row.address(), site));
}

template <class T>
Vector<float, 4> mma_m16n8k16(Words<4> a, Words<2> b, Vector<float, 4> c, Site site = Site::current()) {
  const emulator::Fragment d = emulator::source::mma_m16n8k16<std::is_same_v<T, BF16>>(
      __builtin_bit_cast(emulator::Fragment, a), __builtin_bit_cast(uint64_t, b),
      __builtin_bit_cast(emulator::Fragment, c), site);
  return __builtin_bit_cast(Vector<float, 4>, d);
}

#else

// Declared only for the code under `if constexpr (kAsyncCopies)`.
template <class T, class U>
void copy_async(Shared<T> to, Global<U> from, bool valid) = delete;

template <class T>
Vector<float, 4> mfma_16x16x16(Words<2> a, Words<2> b, Vector<float, 4> c, Site site = Site::current()) {
  const emulator::Fragment d = emulator::source::mfma_16x16x16<std::is_same_v<T, BF16>>(
      __builtin_bit_cast(uint64_t, a), __builtin_bit_cast(uint64_t, b),
      __builtin_bit_cast(emulator::Fragment, c), site);
  return __builtin_bit_cast(Vector<float, 4>, d);
}

#endif

}  // namespace attncheck::gpu
