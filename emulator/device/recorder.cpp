#include "emulator/device/recorder.h"

#include <bit>
#include <span>

namespace attncheck::emulator {
namespace {

// A word at a time is how tables and scales are read.
bool can_be_exposed(int bytes, int mmas_before) { return bytes > 4 && mmas_before > 0; }

}  // namespace

[[gnu::noinline]] Recorder::Logs::value_type* Recorder::find_log(Kind kind, Access access, int bytes,
                                                                 Site site) {
  const auto [entry, is_new] = logs_.try_emplace({launch_->kernel, site, kind, access, bytes});
  if (is_new) entry->second.name = {launch_->kernel, launch_->name_site(site)};
  return &*entry;
}

inline Recorder::Logs::value_type& Recorder::log_of(Kind kind, Access access, int bytes, Site site) {
  const SiteKey key{nullptr, site, kind, access, bytes};
  auto& recent = recent_[SiteKey::Hash()(key)];
  if (recent.first != key.bits()) recent = {key.bits(), find_log(kind, access, bytes, site)};
  return *recent.second;
}

inline Counts& Recorder::note(int thread, Kind kind, uint64_t address, int bytes, Access access, Site site) {
  Logs::value_type& entry = log_of(kind, access, bytes, site);
  SiteLog& log = entry.second;
  const int lane = thread & last_lane_;
  if (log.open == 0) open_.push_back(&entry);
  if (std::exchange(log.lane, lane) != lane) log.made = 0;
  if (log.made == log.open) {
    if (log.open == log.requests.size()) log.requests.emplace_back();
    log.requests[log.open++].size = 0;
  }
  Request& request = log.requests[log.made++];
  request.lanes[request.size] = static_cast<uint8_t>(lane);
  request.addresses[request.size++] = address;
  return log.counts;
}

Counts& Recorder::note_global(int thread, const void* address, int bytes, Access access, Site site) {
  Counts& counts = note(thread, Kind::global, std::bit_cast<uintptr_t>(address), bytes, access, site);
  (access == Access::read ? counts.bytes_read : counts.bytes_written) += bytes;
  if (access == Access::read && can_be_exposed(bytes, warp_mmas(thread))) counts.bytes_exposed += bytes;
  return counts;
}

void Recorder::close_requests() {
  for (Logs::value_type* entry : open_) {
    entry->second.open = 0;
    entry->second.lane = -1;
  }
  open_.clear();
}

void Recorder::start_block(const Launch& launch) {
  launch_ = &launch;
  last_lane_ = launch.architecture.vendor.lanes - 1;
  close_requests();    // which a kernel that failed has left
  fetches_.resize(1);  // the first entry stands for PendingLoad::none
  recent_ = {};
  mmas_ = {};
}

void Recorder::count_global(int thread, const void* address, int bytes, Access access, Site site) {
  note_global(thread, address, bytes, access, site);
}

void Recorder::count_shared(int thread, int64_t offset, int bytes, Access access, Site site) {
  note(thread, Kind::shared, offset, bytes, access, site);
}

PendingLoad Recorder::count_fetch(int thread, const void* address, int bytes, Site site) {
  fetches_.push_back({&note_global(thread, address, bytes, Access::read, site), bytes, warp_mmas(thread)});
  return static_cast<PendingLoad>(fetches_.size() - 1);
}

void Recorder::count_arrival(int thread, PendingLoad load) {
  Fetch& fetch = fetches_[static_cast<size_t>(load)];
  const int bytes = std::exchange(fetch.bytes, 0);
  if (warp_mmas(thread) == fetch.mmas) return;
  fetch.counts->bytes_overlapped += bytes;
  if (can_be_exposed(bytes, fetch.mmas)) fetch.counts->bytes_exposed -= bytes;
}

void Recorder::count_mma(int thread, Site site) {
  ++warp_mmas(thread);
  ++log_of(Kind::mma, Access::read, 0, site).second.counts.mmas;
}

void Recorder::count_warp_requests() {
  const Vendor& vendor = launch_->architecture.vendor;
  for (Logs::value_type* entry : open_) {
    auto& [key, log] = *entry;
    for (Request& request : std::span(log.requests).first(log.open)) {
      if (key.kind == Kind::shared) {
        ++log.counts.shared_requests;
        log.counts.bank_conflicts += bank_conflicts(request, key.bytes, key.access, vendor);
      } else {
        log.counts.sectors += sectors(request, vendor);
      }
    }
  }
  close_requests();
}

Counters Recorder::take_counters() {
  Counters totals;
  for (const auto& [key, log] : logs_) totals[log.name] += log.counts;
  open_.clear();
  logs_.clear();
  return totals;
}

}  // namespace attncheck::emulator
