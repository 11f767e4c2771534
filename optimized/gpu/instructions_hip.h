// AMD's instructions, for gfx90a and gfx942. instructions_emulated.h says what each one does.
#pragma once

#include "optimized/gpu/instructions_device.h"
#include "optimized/gpu/portable_numbers.h"

namespace attncheck::gpu {

GPU_DEVICE uint32_t shuffle_word(uint32_t value, int source_lane, Site = Site::current()) {
  return __builtin_amdgcn_ds_bpermute(source_lane * 4, static_cast<int>(value));
}

GPU_DEVICE int uniform(int value) { return __builtin_amdgcn_readfirstlane(value); }

GPU_DEVICE uint64_t ballot(bool vote, Site = Site::current()) { return __ballot(vote); }

GPU_DEVICE float exp2(float x) { return ::exp2f(x); }

// These cards have no 16-byte copy into LDS. It is declared for the code under `if constexpr (kAsyncCopies)`.
template <class T, class U>
GPU_DEVICE void copy_async(Shared<T> to, Global<U> from, bool valid) = delete;

GPU_DEVICE void commit_copies() {}

// The compiler places the waits that loads need. This one tells it that none is left from a rare branch, for
// which it would later wait behind newer loads.
template <int kPendingGroups>
GPU_DEVICE void wait_copies(Site = Site::current()) {
  constexpr int kNoVectorMemory = 0x0f70;  // vmcnt(0), and the other counters at their largest
  if constexpr (kPendingGroups == 0) __builtin_amdgcn_s_waitcnt(kNoVectorMemory);
}

template <class T>
GPU_DEVICE Vector<float, 4> mfma_16x16x16(Words<2> a, Words<2> b, Vector<float, 4> c,
                                          Site = Site::current()) {
  using Floats = float __attribute__((ext_vector_type(4)));
  Floats d = bit_cast<Floats>(c);
  if constexpr (std::is_same_v<T, F16>) {
    using Halves = _Float16 __attribute__((ext_vector_type(4)));
    d = __builtin_amdgcn_mfma_f32_16x16x16f16(bit_cast<Halves>(a), bit_cast<Halves>(b), d, 0, 0, 0);
  } else {
    using Shorts = short __attribute__((ext_vector_type(4)));
    d = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(bit_cast<Shorts>(a), bit_cast<Shorts>(b), d, 0, 0, 0);
  }
  return bit_cast<Vector<float, 4>>(d);
}

}  // namespace attncheck::gpu
