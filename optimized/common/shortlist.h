// The top of a long row, copied to shared memory in one sweep, so that a selection need not read the row
// again.
//
// A sample of the row suggests a floor, and the list takes every score at or above it, in the row's order.
// The sample decides only the speed: a caller that finds the list too short, or overflowed, works on the row.
//
// A Row has begin() and end(), and load(ScoreIndices), which gives no finite score outside the row. Every
// thread of the block makes each call, and holds the same state.
#pragma once

#include <cfloat>

#include "optimized/common/radix_select.h"
#include "optimized/common/score_loads.h"

namespace attncheck::optimized {

template <int kThreads>
class Shortlist {
  static constexpr int kTile = kSweepTile<kThreads>;
  static constexpr int kScratchWords = gpu::ceil_div(kRadixScratchBytes<kThreads>, 16) * 4;

 public:
  static constexpr int kCapacity = gpu::min(kTile * 3 / 2, 6144);           // within AMD's 64 KiB
  static constexpr int kSharedBytes = 4 * (kScratchWords + 2 * kCapacity);  // a radix select's come first

  // Opens the list, with a floor that somewhat more than `wanted` scores should reach. A row no longer than
  // the list gains nothing from it.
  template <class Row>
  GPU_DEVICE void aim(const Row& row, int wanted) {
    const int length = row.end() - row.begin();
    if (length <= kCapacity) return;
    constexpr int kRun = 2 * kQuad;  // neighbours that are sampled together: 32 bytes of floats
    const int runs = length / kQuads / kRun;
    const int run = static_cast<int>(int64_t{runs} * (gpu::thread_id() / 2) / (kThreads / 2));
    const ThreadScores sample =
        row.load({row.begin() + run * kRun + gpu::thread_id() % 2 * kQuad, runs * kRun});

    // The sample should hold e of the wanted scores. 1.5e + 16 is at least 5.6 deviations above that.
    const float expected = static_cast<float>(wanted) * kTile / static_cast<float>(length);
    const auto rank = static_cast<uint32_t>(gpu::min(1.5F * expected + 16, float{kTile}));
    const RadixCut cut = radix_select<kThreads>(rank, gpu::shared_memory<uint32_t>(), [&](auto count) {
      GPU_UNROLL
      for (const float score : sample.at) count(ordered_key(score), 1U);
    });
    floor_ = gpu::max(-FLT_MAX, value_of_key(cut.key));
    open_ = true;
  }

  // Takes the row's next tile. A list that overflows is emptied and closed.
  GPU_DEVICE void add(ScoreIndices from, const ThreadScores& mine) {
    size_ = rank_in_tile<kThreads>(
        size_, kCapacity, [&](int i) { return mine.at[i] >= floor_; },
        [&](int i, int entry) {
          scores().store(entry, mine.at[i]);
          indices().store(entry, from[i]);
        });
    open_ = size_ <= kCapacity;
    if (!open_) size_ = 0;
  }

  // The rest may be used after the last tile and a barrier.
  GPU_DEVICE bool is_open() const { return open_; }
  GPU_DEVICE int size() const { return size_; }
  GPU_DEVICE bool holds_all_from(float score) const { return open_ && score >= floor_; }
  GPU_DEVICE float score(int entry) const { return scores().load(entry); }
  GPU_DEVICE int index_in_row(int entry) const { return indices().load(entry); }

  GPU_DEVICE ThreadScores load(ScoreIndices entries, float outside) const {
    ThreadScores mine;
    GPU_UNROLL
    for (int first = 0; first < kThreadScores; first += kQuad) {
      Quad quad{};
      if (entries[first] < size_) quad = scores().template load<Quad>(entries[first]);
      GPU_UNROLL
      for (int i = 0; i < kQuad; ++i) mine.at[first + i] = entries[first + i] < size_ ? quad.at[i] : outside;
    }
    return mine;
  }

  // Calls visit(score) for this thread's share of the list if `listed`, and otherwise of the row.
  template <class Row, class Visit>
  GPU_DEVICE void sweep(bool listed, const Row& row, Visit visit) const {
    if (listed) {
      for (int entry = gpu::thread_id(); entry < size_; entry += kThreads) visit(score(entry));
      return;
    }
    for (ScoreIndices at = indices_in_tile<kThreads>(row.begin()); at.first < row.end(); at.first += kTile) {
      const ThreadScores mine = row.load(at);
      GPU_UNROLL
      for (const float score : mine.at) visit(score);
    }
  }

 private:
  static GPU_DEVICE gpu::Shared<float> scores() { return gpu::shared_memory<float>() + kScratchWords; }
  static GPU_DEVICE gpu::Shared<int> indices() {
    return gpu::shared_memory<int>() + (kScratchWords + kCapacity);
  }

  float floor_ = 0;
  int size_ = 0;
  bool open_ = false;
};

}  // namespace attncheck::optimized
