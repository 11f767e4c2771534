// Finds where a descending sum of weights reaches a target, without sorting: with weights of 1, the k-th
// largest of a row.
//
// Each pass fixes up to 11 more bits of the answer from a histogram of the keys that match it so far. The
// keys are visited again in every pass and no candidate is buffered, so nothing can overflow, whatever their
// distribution. Weights are integers, so the order of the atomics does not show.
#pragma once

#include "optimized/gpu/block.h"

namespace attncheck::optimized {

// Unsigned keys that order as the floats do, with -0 equal to +0. No number has the key 0.
GPU_DEVICE uint32_t ordered_key(float value) {
  const auto bits = gpu::bit_cast<uint32_t>(value);
  return bits > 0x80000000U ? ~bits : bits | 0x80000000U;
}

GPU_DEVICE float value_of_key(uint32_t key) {
  return gpu::bit_cast<float>(key >= 0x80000000U ? key & 0x7fffffffU : ~key);
}

struct RadixCut {
  uint32_t key;    // the largest such that the keys at or above it weigh at least the target
  uint32_t above;  // the weight of the keys above it, which is less than the target
  uint32_t equal;  // the weight of those equal to it: 0 if all the keys together fall short of the target
};

inline constexpr int kRadixBits = 11;
inline constexpr int kRadixBins = 1 << kRadixBits;

// The histogram, a RadixCut, and the scan's scratch.
template <int kThreads>
inline constexpr int kRadixScratchBytes = 4 * kRadixBins + 16 + gpu::kBlockScratchBytes<kThreads>;

// for_each(count) calls count(key, weight) for this thread's share of the keys. The target is at least 1, and
// their total weight must fit in 32 bits. Every thread of the block makes the call and gets the same cut.
// `scratch` is aligned to 16 bytes, and is free again on return.
template <int kThreads, class ForEach>
GPU_DEVICE RadixCut radix_select(uint32_t target, gpu::Shared<uint32_t> scratch, ForEach for_each) {
  constexpr int kOwned = kRadixBins / kThreads;  // bins of each thread; bin 0 holds the largest digit
  static_assert(kOwned % 4 == 0);
  const int first_bin = gpu::thread_id() * kOwned;
  RadixCut cut{};
  for (int open_bits = 32; open_bits > 0; open_bits -= kRadixBits) {
    const int shift = gpu::max(open_bits - kRadixBits, 0);
    const uint32_t open = ~0U >> (32 - open_bits);
    GPU_UNROLL
    for (int i = 0; i < kOwned; i += 4) scratch.store(first_bin + i, gpu::Words<4>{});
    gpu::barrier();
    for_each([&](uint32_t key, uint32_t weight) {
      if ((key & ~open) == cut.key) scratch.atomic_add((~key & open) >> shift, weight);
    });
    gpu::barrier();

    gpu::Words<4> bins[kOwned / 4];
    uint32_t owned = 0;
    GPU_UNROLL
    for (int i = 0; i < kOwned; ++i) {
      if (i % 4 == 0) bins[i / 4] = scratch.load<gpu::Words<4>>(first_bin + i);
      owned += bins[i / 4].at[i % 4];
    }
    const auto scan = gpu::scan_block<kThreads>(owned, 0U, gpu::Sum{}, scratch + (kRadixBins + 4));
    if (cut.above + scan.total < target) return cut;
    uint32_t above = cut.above + scan.exclusive;
    GPU_UNROLL
    for (int i = 0; i < kOwned; ++i) {
      const uint32_t through = above + bins[i / 4].at[i % 4];
      if (above < target && through >= target) {
        const uint32_t digit = (open >> shift) - (first_bin + i);
        scratch.store(kRadixBins, gpu::Words<4>{{cut.key | digit << shift, above, through - above}});
      }
      above = through;
    }
    gpu::barrier();
    const auto found = scratch.load<gpu::Words<4>>(kRadixBins);
    cut = {found.at[0], found.at[1], found.at[2]};
  }
  gpu::barrier();
  return cut;
}

}  // namespace attncheck::optimized
