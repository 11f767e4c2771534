#include "emulator/device/warp_instructions.h"

#include <bit>

namespace attncheck::emulator {
namespace {

template <class Visit>
void for_each_lane(LaneMask mask, Visit visit) {
  for (; mask != 0; mask &= mask - 1) visit(std::countr_zero(mask));
}

}  // namespace

void shuffle(LaneMask mask, const Lanes<uint32_t>& values, const Lanes<int>& source_lanes,
             Lanes<uint32_t>& results) {
  const Lanes<uint32_t> before = values;
  for_each_lane(mask, [&](int lane) { results[lane] = before[source_lanes[lane]]; });
}

LaneMask ballot(LaneMask mask, const Lanes<uint32_t>& votes) {
  LaneMask ayes = 0;
  for_each_lane(mask, [&](int lane) { ayes |= LaneMask{votes[lane] != 0} << lane; });
  return ayes;
}

bool is_uniform(LaneMask mask, const Lanes<uint32_t>& values) {
  bool same = true;
  for_each_lane(mask, [&](int lane) { same &= values[lane] == values[std::countr_zero(mask)]; });
  return same;
}

}  // namespace attncheck::emulator
