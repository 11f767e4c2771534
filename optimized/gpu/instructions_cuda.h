// NVIDIA's instructions, for sm_80 and later. instructions_emulated.h says what each one does.
#pragma once

#include "optimized/gpu/instructions_device.h"

namespace attncheck::gpu {

GPU_DEVICE uint32_t shuffle_word(uint32_t value, int source_lane, Site = Site::current()) {
  return __shfl_sync(0xffffffffU, value, source_lane);
}

// redux.sync writes a uniform register. After a shuffle, the compiler for sm_80 would still expect
// divergence.
GPU_DEVICE int uniform(int value) { return __reduce_max_sync(0xffffffffU, value); }

GPU_DEVICE uint64_t ballot(bool vote, Site = Site::current()) { return __ballot_sync(0xffffffffU, vote); }

GPU_DEVICE float exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

template <class T>
GPU_DEVICE float to_float(T value) {
  if constexpr (std::is_same_v<T, F16>) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
    return wide;
  } else {
    return __uint_as_float(uint32_t{value.bits} << 16U);
  }
}

template <class T>
GPU_DEVICE uint32_t pack(float low, float high) {
  uint32_t word;
  if constexpr (std::is_same_v<T, F16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

// sm_80 has no mul.bf16x2. Adding -0 changes nothing, not even a zero's sign.
template <class T>
GPU_DEVICE uint32_t scale_pair(uint32_t pair, uint32_t factors) {
  uint32_t word;
  if constexpr (std::is_same_v<T, F16>) {
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(word) : "r"(pair), "r"(factors));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(word) : "r"(pair), "r"(factors), "r"(0x80008000U));
  }
  return word;
}

GPU_DEVICE uint32_t spread_bytes(uint32_t word, int half) {
  return __byte_perm(word, 0, half == 0 ? 0x4140 : 0x4342);
}

template <class T>
GPU_DEVICE uint32_t shared_address(Shared<T> view) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(view.address()));
}

template <class T, class U>
GPU_DEVICE void copy_async(Shared<T> to, Global<U> from, bool valid, Site = Site::current()) {
  asm volatile(
      "{ .reg .pred ignore; setp.eq.u32 ignore, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, ignore; }" ::
          "r"(shared_address(to)),
      "l"(__cvta_generic_to_global(from.address())), "r"(valid ? 1 : 0)
      : "memory");
}

GPU_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPendingGroups>
GPU_DEVICE void wait_copies(Site = Site::current()) {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPendingGroups) : "memory");
}

template <bool kTransposed, class T>
GPU_DEVICE Words<4> ldmatrix_x4(Shared<T> row, Site = Site::current()) {
  Words<4> r;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(r.at[0]), "=r"(r.at[1]), "=r"(r.at[2]), "=r"(r.at[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(r.at[0]), "=r"(r.at[1]), "=r"(r.at[2]), "=r"(r.at[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
  return r;
}

template <class T>
GPU_DEVICE Vector<float, 4> mma_m16n8k16(Words<4> a, Words<2> b, Vector<float, 4> c, Site = Site::current()) {
#define GPU_MMA(TYPE)                                                       \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE       \
               ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : "+f"(c.at[0]), "+f"(c.at[1]), "+f"(c.at[2]), "+f"(c.at[3]) \
               : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b.at[0]), "r"(b.at[1]))
  if constexpr (std::is_same_v<T, F16>) {
    GPU_MMA("f16");
  } else {
    GPU_MMA("bf16");
  }
#undef GPU_MMA
  return c;
}

}  // namespace attncheck::gpu
