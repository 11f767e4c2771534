// One block of a launch: its shared memory, and the checks and counts of what its threads do.
//
// The caller runs the threads, in any way that it likes, and tells the block of each access. Whatever
// hardware leaves undefined is thrown as a gpu::Error that names the kernel, block, thread and site. An
// access out of bounds is a gpu::InvalidAccess. Blocks share no state, so each may run on its own host
// thread.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "emulator/device/access.h"
#include "emulator/device/launch.h"
#include "emulator/device/race_detector.h"
#include "emulator/device/recorder.h"
#include "emulator/device/registers.h"

namespace attncheck::emulator {

class Block {
 public:
  // Begins a block, in the memory of the last one. `launch` must outlive the block. Nothing is counted if
  // `recorder` is null, and a recorder serves one block at a time.
  void start(const Launch& launch, std::array<int, 3> index, Recorder* recorder = nullptr);

  // It starts as NaN in fp16, bf16 and fp32.
  std::byte* shared_memory() { return reinterpret_cast<std::byte*>(shared_.data()); }

  // Call one of these three before each access. Sizes are powers of 2, up to 16.
  void check_global(int thread, const Buffer& buffer, const void* address, int bytes, Access access,
                    Site site) {
    check_range(thread, buffer, address, bytes, access, site);
    if (recorder_ != nullptr) recorder_->count_global(thread, address, bytes, access, site);
  }

  template <int kBytes, Access kAccess>
  [[gnu::always_inline]] void check_shared(int thread, int64_t offset, Site site) {
    if (offset < 0 || offset > shared_bytes_ - kBytes || offset % kBytes != 0)
      fail_range(thread, "shared memory", shared_bytes_, offset, kBytes, kAccess, site);
    if (!races_.record<kBytes, kAccess>(thread, offset)) fail_race(thread, offset, kAccess, site);
    if (recorder_ != nullptr) recorder_->count_shared(thread, offset, kBytes, kAccess, site);
  }

  // For a read of global memory whose value is wanted later. Call count_arrival when it is used.
  PendingLoad check_fetch(int thread, const Buffer& buffer, const void* address, int bytes, Site site) {
    check_range(thread, buffer, address, bytes, Access::read, site);
    return recorder_ == nullptr ? PendingLoad::none : recorder_->count_fetch(thread, address, bytes, site);
  }

  // Copies kCopyBytes to shared memory, or zeros if not `valid`. They land when the thread waits for their
  // group, and not before.
  void start_copy(int thread, int64_t offset, const Buffer& buffer, const void* from, bool valid, Site site);
  void commit_copies(int thread) { ++copies_[thread].committed; }
  void wait_copies(int thread, int pending_groups);

  // Call these before the instructions of warp_instructions.h. `thread` takes part, with the lanes of `mask`.
  void check_shuffle(int thread, LaneMask mask, int source_lane, Site site) const {
    if (static_cast<unsigned>(source_lane) >= kMostLanes || !has_lane(mask, source_lane))
      fail_shuffle(thread, source_lane, site);
  }
  void check_uniform(int thread, LaneMask mask, const Lanes<uint32_t>& values, Site site) const;

  // Every thread of the block has reached a barrier.
  void pass_barrier();

  void end_thread(int thread) const {
    if (!copies_[thread].in_flight.empty())
      fail(thread, Site::none, "missing wait: the thread ends with an async copy in flight");
  }

  // These three do nothing without a recorder, which describes them.
  void count_arrival(int thread, PendingLoad load) {
    if (load != PendingLoad::none) recorder_->count_arrival(thread, load);
  }
  void count_mma(int thread, Site site) {
    if (recorder_ != nullptr) recorder_->count_mma(thread, site);
  }
  void count_warp_requests() {
    if (recorder_ != nullptr) recorder_->count_warp_requests();
  }

  // For the errors that the caller finds, such as divergence: of one thread, or of the whole block.
  [[noreturn, gnu::cold]] void fail(int thread, Site site, std::string_view what) const;
  [[noreturn, gnu::cold]] void fail(std::string_view what) const;

 private:
  struct alignas(128) Line {  // a word from each bank
    std::array<std::byte, 128> bytes;
  };

  struct Copy {
    int64_t offset;
    const void* from;  // null for zeros
    int group;
    PendingLoad load;
  };

  struct Copies {
    std::vector<Copy> in_flight;
    int committed = 0;
  };

  void check_range(int thread, const Buffer& buffer, const void* address, int bytes, Access access,
                   Site site) const {
    const int64_t offset = offset_in(buffer.data, address);
    if (offset < 0 || offset > buffer.bytes - bytes ||
        (reinterpret_cast<uintptr_t>(address) & (bytes - 1)) != 0)
      fail_range(thread, buffer.name, buffer.bytes, offset, bytes, access, site);
  }

  std::string name() const;
  std::string message(int thread, Site site, std::string_view what) const;
  [[noreturn, gnu::cold]] void fail_range(int thread, const char* buffer, int64_t size, int64_t offset,
                                          int bytes, Access access, Site site) const;
  [[noreturn, gnu::cold]] void fail_race(int thread, int64_t offset, Access access, Site site) const;
  [[noreturn, gnu::cold]] void fail_shuffle(int thread, int source_lane, Site site) const;

  const Launch* launch_ = nullptr;
  std::array<int, 3> index_{};
  Recorder* recorder_ = nullptr;
  int64_t shared_bytes_ = 0;
  std::vector<Line> shared_;
  RaceDetector races_;
  std::vector<Copies> copies_;  // by thread
};

}  // namespace attncheck::emulator
