// Reduction and scan over a block, for any type of 4 or 8 bytes.
//
// Values are combined in thread order, grouped in a way that depends only on kThreads and kLanes. So
// `combine` need not commute, and floats give the same bits on every run. A value passes through at most
// kBlockDepth<kThreads> combinations, which is what a rounding bound needs.
//
// Every thread of the block must make the call. `scratch` is kBlockScratchBytes<kThreads> of shared memory,
// aligned to 8, of any element type. Each call ends with a barrier, so the next may use the same scratch.
#pragma once

#include <bit>

#include "optimized/gpu/gpu.h"

namespace attncheck::gpu {

template <int kThreads>
inline constexpr int kBlockScratchBytes = kThreads / kLanes * 8;

template <int kThreads>
inline constexpr int kBlockDepth = std::countr_zero(unsigned{kLanes}) + kThreads / kLanes;

// A thread's `inclusive` has the bits of the next thread's `exclusive`, and the last one's those of `total`.
// Rounding can still make a float sum dip from one thread to the next, or rise across a thread that gave 0.
template <class T>
struct Scan {
  T exclusive;  // of the threads before this one
  T inclusive;
  T total;
};

namespace detail {

// Takes the total that each warp's last lane holds, and calls visit(warp, total) for every warp in order.
template <int kThreads, class T, class U, class Visit>
GPU_DEVICE void visit_warp_totals(T total, Shared<U> scratch, Visit visit, Site site) {
  static_assert(kThreads % kLanes == 0 && (sizeof(T) == 4 || sizeof(T) == 8) && 8 % sizeof(U) == 0);
  using Unit = Words<sizeof(T) / 4>;
  constexpr int64_t kStep = 8 / sizeof(U);
  if (lane_id() == kLanes - 1) scratch.store(warp_id() * kStep, bit_cast<Unit>(total), site);
  barrier(site);
  GPU_UNROLL
  for (int warp = 0; warp < kThreads / kLanes; ++warp) {
    visit(warp, bit_cast<T>(scratch.template load<Unit>(warp * kStep, site)));
  }
  barrier(site);
}

}  // namespace detail

// The combination of this lane's value with those of all lower lanes. It needs only the warp.
template <class T, class Combine>
GPU_DEVICE T scan_lanes(T value, Combine combine, Site site = Site::current()) {
  GPU_UNROLL
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const T lower = gpu::shuffle(value, max(lane_id() - distance, 0), site);
    if (lane_id() >= distance) value = combine(lower, value);
  }
  return value;
}

// Every thread gets the same bits.
template <int kThreads, class T, class Combine, class U>
GPU_DEVICE T reduce_block(T value, Combine combine, Shared<U> scratch, Site site = Site::current()) {
  T total = value;
  detail::visit_warp_totals<kThreads>(
      scan_lanes(value, combine, site), scratch,
      [&](int warp, T part) { total = warp == 0 ? part : combine(total, part); }, site);
  return total;
}

// `identity` leaves a value as it is when combined with it.
template <int kThreads, class T, class Combine, class U>
GPU_DEVICE Scan<T> scan_block(T value, T identity, Combine combine, Shared<U> scratch,
                              Site site = Site::current()) {
  const T through_lane = scan_lanes(value, combine, site);
  const T before_lane = gpu::shuffle(through_lane, max(lane_id() - 1, 0), site);
  T before_warp = identity;
  T total = identity;
  detail::visit_warp_totals<kThreads>(
      through_lane, scratch,
      [&](int warp, T part) {
        if (warp == warp_id()) before_warp = total;
        total = combine(total, part);
      },
      site);
  return {lane_id() == 0 ? before_warp : combine(before_warp, before_lane),
          combine(before_warp, through_lane), total};
}

struct Min {
  template <class T>
  GPU_DEVICE T operator()(T a, T b) const {
    return min(a, b);
  }
};

}  // namespace attncheck::gpu
