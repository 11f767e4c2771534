#include "emulator/device/requests.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <span>

namespace attncheck::emulator {
namespace {

constexpr int kBanks = 32;  // of 4 bytes, on both vendors

// The banks serve 128 bytes in a pass, so a warp's request is split into phases of neighbouring lanes.
// AMD's 16-byte reads pair lanes 0-3 with 20-23, 4-7 with 16-19, 8-11 with 28-31, and 12-15 with 24-27.
int phase_of(int lane, int bytes, Access access, const Vendor& vendor) {
  if (is_amd(vendor) && bytes == 16 && access == Access::read) {
    const int quad = lane % 32 / 4;
    return lane / 32 * 4 + (quad < 4 ? quad : (quad - 4) ^ 1);
  }
  return lane * std::max(bytes, 4) / (kBanks * 4);
}

}  // namespace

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

}  // namespace attncheck::emulator
