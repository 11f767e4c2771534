#include "emulator/device/block.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "core/device_error.h"
#include "emulator/device/warp_instructions.h"

namespace attncheck::emulator {

void Block::start(const Launch& launch, std::array<int, 3> index, Recorder* recorder) {
  launch_ = &launch;
  index_ = index;
  recorder_ = recorder;
  if (recorder != nullptr) recorder->start_block(launch);
  shared_bytes_ = launch.shared_bytes;
  shared_.resize(std::max(shared_.size(), launch.shared_bytes / sizeof(Line) + 1));
  std::fill_n(shared_memory(), launch.shared_bytes, std::byte{0xff});
  races_.reset(launch.shared_bytes);
  copies_.resize(launch.threads);
  for (Copies& copies : copies_) {
    copies.in_flight.clear();
    copies.committed = 0;
  }
}

void Block::start_copy(int thread, int64_t offset, const Buffer& buffer, const void* from, bool valid,
                       Site site) {
  const PendingLoad load = valid ? check_fetch(thread, buffer, from, kCopyBytes, site) : PendingLoad::none;
  check_shared<kCopyBytes, Access::write>(thread, offset, site);
  races_.record_copy_in_flight(thread, offset);
  __builtin_prefetch(from);
  Copies& copies = copies_[thread];
  copies.in_flight.push_back({offset, valid ? from : nullptr, copies.committed, load});
}

void Block::wait_copies(int thread, int pending_groups) {
  Copies& copies = copies_[thread];
  auto copy = copies.in_flight.begin();
  for (; copy != copies.in_flight.end() && copy->group < copies.committed - pending_groups; ++copy) {
    static constexpr std::array<std::byte, kCopyBytes> kZeros{};
    std::memcpy(shared_memory() + copy->offset, copy->from == nullptr ? kZeros.data() : copy->from,
                kCopyBytes);
    races_.record_copy_landed(thread, copy->offset);
    count_arrival(thread, copy->load);
  }
  copies.in_flight.erase(copies.in_flight.begin(), copy);
}

void Block::check_uniform(int thread, LaneMask mask, const Lanes<uint32_t>& values, Site site) const {
  if (!is_uniform(mask, values))
    fail(thread, site, "divergent warp: its lanes differ in a value that is declared uniform");
}

void Block::pass_barrier() {
  races_.reset(launch_->shared_bytes);
  for (int thread = 0; thread < launch_->threads; ++thread) {
    for (const Copy& copy : copies_[thread].in_flight) races_.record_copy_in_flight(thread, copy.offset);
  }
}

std::string Block::name() const {
  return fmt::format("kernel {}, block ({},{},{})", launch_->kernel, index_[0], index_[1], index_[2]);
}

std::string Block::message(int thread, Site site, std::string_view what) const {
  return fmt::format("{}, thread {}{}: {}", name(), thread,
                     site == Site::none ? "" : " at " + launch_->name_site(site), what);
}

void Block::fail(int thread, Site site, std::string_view what) const {
  throw gpu::Error(message(thread, site, what));
}

void Block::fail(std::string_view what) const { throw gpu::Error(fmt::format("{}: {}", name(), what)); }

void Block::fail_range(int thread, const char* buffer, int64_t size, int64_t offset, int bytes, Access access,
                       Site site) const {
  const std::string what = fmt::format("{} {} bytes at byte {} of {}", verb_of(access), bytes, offset,
                                       buffer == nullptr ? "an absent tensor" : buffer);
  if (offset >= 0 && offset <= size - bytes) fail(thread, site, "misaligned access: " + what);
  throw gpu::InvalidAccess(message(thread, site, fmt::format("out of bounds: {}, which has {}", what, size)));
}

void Block::fail_race(int thread, int64_t offset, Access access, Site site) const {
  fail(thread, site, races_.describe_conflict(thread, offset, access));
}

void Block::fail_shuffle(int thread, int source_lane, Site site) const {
  if (source_lane < 0 || source_lane >= launch_->architecture.vendor.lanes)
    fail(thread, site, "shuffle from a lane outside the warp");
  fail(thread, site, fmt::format("shuffle from lane {}, which does not take part", source_lane));
}

}  // namespace attncheck::emulator
