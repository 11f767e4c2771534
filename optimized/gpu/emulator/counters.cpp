#include "optimized/gpu/emulator/counters.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

namespace attncheck::gpu::emulator {
namespace {

constexpr int kBanks = 32;  // of 4 bytes, on both vendors

struct LaneAccess {
  int thread;
  uint64_t address;
};

struct SiteLog {
  Site site;
  std::map<int, size_t> made;                     // by each thread
  std::vector<std::vector<LaneAccess>> requests;  // the n-th access of every lane
};

// file, line, column, shared, access, bytes
using SiteKey = std::tuple<const char*, uint32_t, uint32_t, bool, Access, int>;

std::map<SiteKey, SiteLog> logs;
std::vector<Site> mma_sites;
Counters totals;

// The banks serve 128 bytes in a pass, so a warp's request is split into phases of neighbouring lanes.
// AMD's 16-byte reads pair lanes 0-3 with 20-23, 4-7 with 16-19, 8-11 with 28-31, and 12-15 with 24-27.
int phase_of(int lane, int bytes, Access access, const Vendor& vendor) {
  if (vendor.lanes == kAmd.lanes && bytes == 16 && access == Access::read) {
    const int quad = lane % 32 / 4;
    return lane / 32 * 4 + (quad < 4 ? quad : (quad - 4) ^ 1);
  }
  return lane / (kBanks * 4 / std::max(bytes, 4));
}

int64_t bank_conflicts(const std::vector<LaneAccess>& request, int bytes, Access access,
                       const Vendor& vendor) {
  std::map<int, std::set<uint64_t>> phases;  // lanes that want the same word share it
  for (const auto [thread, address] : request) {
    auto& words = phases[phase_of(thread % vendor.lanes, bytes, access, vendor)];
    for (int byte = 0; byte < bytes; byte += 4) words.insert((address + byte) / 4);
  }
  int64_t extra = 0;
  for (const auto& phase : phases) {
    std::array<int, kBanks> wanted{};
    for (const uint64_t word : phase.second) ++wanted[word % kBanks];
    extra += *std::max_element(wanted.begin(), wanted.end()) - 1;
  }
  return extra;
}

int64_t sectors(const std::vector<LaneAccess>& request, const Vendor& vendor) {
  std::set<uint64_t> touched;
  for (const LaneAccess& access : request) touched.insert(access.address / vendor.sector_bytes);
  return std::ssize(touched);
}

}  // namespace

Counts& Counts::operator+=(const Counts& other) {
  for (const auto field : {&Counts::bytes_read, &Counts::bytes_written, &Counts::sectors,
                           &Counts::shared_requests, &Counts::bank_conflicts, &Counts::mmas}) {
    this->*field += other.*field;
  }
  return *this;
}

void count_access(bool shared, Access access, uint64_t address, int bytes, Site site) {
  SiteLog& log = logs[{site.file_name(), site.line(), site.column(), shared, access, bytes}];
  log.site = site;
  const size_t nth = log.made[position.thread]++;
  if (nth == log.requests.size()) log.requests.emplace_back();
  log.requests[nth].push_back({position.thread, address});
}

void count_mma(Site site) { mma_sites.push_back(site); }

void count_warp_requests(const char* kernel, const Vendor& vendor) {
  for (const auto& [key, log] : logs) {
    const auto [file, line, column, shared, access, bytes] = key;
    Counts& counts = totals[{kernel, to_string(log.site)}];
    for (const auto& request : log.requests) {
      if (shared) {
        ++counts.shared_requests;
        counts.bank_conflicts += bank_conflicts(request, bytes, access, vendor);
      } else {
        (access == Access::read ? counts.bytes_read : counts.bytes_written) += std::ssize(request) * bytes;
        counts.sectors += sectors(request, vendor);
      }
    }
  }
  for (const Site site : mma_sites) ++totals[{kernel, to_string(site)}].mmas;
  discard_warp_requests();
}

void discard_warp_requests() {
  logs.clear();
  mma_sites.clear();
}

Counters take_counters() { return std::exchange(totals, {}); }

std::string to_string(const Counters& counters) {
  constexpr std::string_view kRow = "{:<23} {:<28}{:>12}{:>14}{:>10}{:>16}{:>15}{:>10}\n";
  std::string table = fmt::format(kRow, "kernel", "site", "bytes read", "bytes written", "sectors",
                                  "shared requests", "bank conflicts", "MMAs");
  for (const auto& [where, c] : counters) {
    table += fmt::format(kRow, where.kernel, where.site, c.bytes_read, c.bytes_written, c.sectors,
                         c.shared_requests, c.bank_conflicts, c.mmas);
  }
  return table;
}

}  // namespace attncheck::gpu::emulator
