#include "optimized/gpu/emulator/counters.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "optimized/gpu/emulator/scheduler.h"

namespace attncheck::gpu::emulator {
namespace {

constexpr int kBanks = 32;  // of 4 bytes, on both vendors

// One access from each of some lanes.
struct Request {
  int size = 0;
  std::array<uint8_t, kMostLanes> lanes;
  std::array<uint64_t, kMostLanes> addresses;
};

enum class Kind : uint8_t { global, shared, mma };

struct SiteKey {
  const char* kernel;
  Site site;
  Kind kind;
  Access access;
  int bytes;

  bool operator==(const SiteKey& other) const { return kernel == other.kernel && bits() == other.bits(); }

  // An address has its top 16 bits to spare.
  uint64_t bits() const {
    return uint64_t{bits_of(site)} << 16U | bytes << 4U | static_cast<int>(kind) << 2U |
           static_cast<int>(access);
  }

  struct Hash {
    size_t operator()(const SiteKey& key) const { return key.bits() * 0x9e3779b97f4a7c15 >> 56U; }
  };
};

// Lanes run one after the other, so only the running one's accesses need numbering.
struct SiteLog {
  Counts counts;
  std::vector<Request> requests;  // the first `open` are the running warp's
  size_t open = 0;
  int lane = -1;
  size_t made = 0;  // by that lane
};

using Logs = std::unordered_map<SiteKey, SiteLog, SiteKey::Hash>;

struct Fetch {
  Counts* counts;
  int bytes;  // 0 once it has arrived
  int mmas;   // that its warp had issued before it
};

struct Recorder {
  Logs logs;
  std::array<std::pair<uint64_t, Logs::value_type*>, 256> recent{};  // of the running block, by hash
  std::vector<Logs::value_type*> open;   // those with requests of the running warp
  std::vector<Fetch> fetches;            // of the running block, by ticket
  std::array<int, kMostThreads> mmas{};  // by each warp's first thread
};

Recorder recorder;

int& warp_mmas() { return recorder.mmas[position.thread - running_lane()]; }

[[gnu::noinline]] Logs::value_type* find_log(Kind kind, Access access, int bytes, Site site) {
  return &*recorder.logs.try_emplace({scheduler.launch->name, site, kind, access, bytes}).first;
}

inline Logs::value_type& log_of(Kind kind, Access access, int bytes, Site site) {
  const SiteKey key{nullptr, site, kind, access, bytes};
  auto& recent = recorder.recent[SiteKey::Hash()(key)];
  if (recent.first != key.bits()) recent = {key.bits(), find_log(kind, access, bytes, site)};
  return *recent.second;
}

Counts& note(Kind kind, Access access, uint64_t address, int bytes, Site site) {
  Logs::value_type& entry = log_of(kind, access, bytes, site);
  SiteLog& log = entry.second;
  if (log.open == 0) recorder.open.push_back(&entry);
  if (std::exchange(log.lane, running_lane()) != running_lane()) log.made = 0;
  if (log.made == log.open) {
    if (log.open == log.requests.size()) log.requests.emplace_back();
    log.requests[log.open++].size = 0;
  }
  Request& request = log.requests[log.made++];
  request.lanes[request.size] = static_cast<uint8_t>(log.lane);
  request.addresses[request.size++] = address;
  return log.counts;
}

// A word at a time is how tables and scales are read.
bool can_be_exposed(int bytes, int mmas_before) { return bytes > 4 && mmas_before > 0; }

Counts& note_global(Access access, const void* address, int bytes, Site site) {
  Counts& counts = note(Kind::global, access, std::bit_cast<uintptr_t>(address), bytes, site);
  (access == Access::read ? counts.bytes_read : counts.bytes_written) += bytes;
  if (access == Access::read && can_be_exposed(bytes, warp_mmas())) counts.bytes_exposed += bytes;
  return counts;
}

void close_requests() {
  for (Logs::value_type* entry : recorder.open) {
    entry->second.open = 0;
    entry->second.lane = -1;
  }
  recorder.open.clear();
}

// The banks serve 128 bytes in a pass, so a warp's request is split into phases of neighbouring lanes.
// AMD's 16-byte reads pair lanes 0-3 with 20-23, 4-7 with 16-19, 8-11 with 28-31, and 12-15 with 24-27.
int phase_of(int lane, int bytes, Access access, const Vendor& vendor) {
  if (vendor.lanes == kAmd.lanes && bytes == 16 && access == Access::read) {
    const int quad = lane % 32 / 4;
    return lane / 32 * 4 + (quad < 4 ? quad : (quad - 4) ^ 1);
  }
  return lane * std::max(bytes, 4) / (kBanks * 4);
}

// Accesses are aligned and of one size, so two of them meet in all of their banks or in none.
int64_t bank_conflicts(const Request& request, int bytes, Access access, const Vendor& vendor) {
  const int unit_bytes = std::max(bytes, 4);
  const int groups = kBanks * 4 / unit_bytes;  // of banks, and lanes in a phase
  const int shift = std::countr_zero(static_cast<unsigned>(unit_bytes));
  std::array<uint8_t, kMostLanes> depth{};                 // by phase and group
  std::array<std::array<int, kBanks>, kMostLanes> wanted;  // the different units, likewise
  std::array<uint8_t, kMostLanes / 8> extra{};             // by phase
  for (int i = 0; i < request.size; ++i) {
    const int phase = phase_of(request.lanes[i], bytes, access, vendor);
    const auto unit = static_cast<int>(request.addresses[i] >> shift);
    const int slot = phase * groups + (unit & (groups - 1));
    int* end = wanted[slot].data() + depth[slot];
    if (std::find(wanted[slot].data(), end, unit) != end) continue;  // lanes that want the same share it
    *end = unit;
    extra[phase] = std::max(extra[phase], depth[slot]++);
  }
  return std::accumulate(extra.begin(), extra.end(), 0);
}

int64_t sectors(Request& request, const Vendor& vendor) {
  const std::span touched(request.addresses.data(), request.size);
  for (uint64_t& address : touched) address &= ~static_cast<uint64_t>(vendor.sector_bytes - 1);
  if (!std::is_sorted(touched.begin(), touched.end())) std::sort(touched.begin(), touched.end());
  return std::unique(touched.begin(), touched.end()) - touched.begin();
}

}  // namespace

Counts& Counts::operator+=(const Counts& other) {
  for (const auto field :
       {&Counts::bytes_read, &Counts::bytes_written, &Counts::sectors, &Counts::shared_requests,
        &Counts::bank_conflicts, &Counts::mmas, &Counts::bytes_overlapped, &Counts::bytes_exposed}) {
    this->*field += other.*field;
  }
  return *this;
}

void start_counting_block() {
  close_requests();  // which a kernel that failed has left
  recorder.fetches.resize(kNoTicket + 1);
  recorder.recent = {};
  recorder.mmas = {};
}

void* count_global(Access access, const void* address, int bytes, Site site) {
  note_global(access, address, bytes, site);
  return const_cast<void*>(address);
}

PendingLoad count_fetch(const void* address, int bytes, Site site) {
  recorder.fetches.push_back({&note_global(Access::read, address, bytes, site), bytes, warp_mmas()});
  return static_cast<PendingLoad>(recorder.fetches.size() - 1);
}

void count_arrival(PendingLoad ticket) {
  Fetch& fetch = recorder.fetches[ticket];
  const int bytes = std::exchange(fetch.bytes, 0);
  if (warp_mmas() == fetch.mmas) return;
  fetch.counts->bytes_overlapped += bytes;
  if (can_be_exposed(bytes, fetch.mmas)) fetch.counts->bytes_exposed -= bytes;
}

void* count_shared(Access access, const void* address, int bytes, Site site) {
  note(Kind::shared, access, static_cast<const std::byte*>(address) - shared_bytes, bytes, site);
  return const_cast<void*>(address);
}

void count_mma(Site site) {
  ++warp_mmas();
  ++log_of(Kind::mma, Access::read, 0, site).second.counts.mmas;
}

void count_warp_requests() {
  const Vendor& vendor = scheduler.launch->vendor;
  for (Logs::value_type* entry : recorder.open) {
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

Counters take_counters() {
  Counters totals;
  for (const auto& [key, log] : recorder.logs) totals[{key.kernel, to_string(key.site)}] += log.counts;
  recorder = {};
  return totals;
}

std::string to_string(const Counters& counters) {
  constexpr std::string_view kRow = "{:<23} {:<28}{:>12}{:>14}{:>10}{:>16}{:>15}{:>10}{:>17}{:>14}\n";
  std::string table =
      fmt::format(kRow, "kernel", "site", "bytes read", "bytes written", "sectors", "shared requests",
                  "bank conflicts", "MMAs", "bytes overlapped", "bytes exposed");
  for (const auto& [where, c] : counters) {
    table += fmt::format(kRow, where.kernel, where.site, c.bytes_read, c.bytes_written, c.sectors,
                         c.shared_requests, c.bank_conflicts, c.mmas, c.bytes_overlapped, c.bytes_exposed);
  }
  return table;
}

}  // namespace attncheck::gpu::emulator
