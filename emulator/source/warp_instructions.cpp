// Each lane puts its operands aside and waits. The last to arrive runs the instruction for the whole warp.
#include "emulator/device/warp_instructions.h"

#include <array>
#include <cstring>

#include "emulator/source/scheduler.h"

namespace attncheck::emulator::source {
namespace {

struct alignas(64) Operands {
  Lanes<uint32_t> words;
  Lanes<int> source_lanes;
  Lanes<Fragment> a;  // of mma, or the rows of ldmatrix
  Lanes<uint64_t> a_of_mfma;
  Lanes<uint64_t> b;
  Lanes<Fragment> c;
};

Operands operands;

Site warp_site() { return site_of(scheduler.warp_stop.location); }

void give_words() {
  for (int lane = 0, last = scheduler.last_lane; lane <= last; ++lane)
    scheduler.results[lane][0] = operands.words[lane];
}

void run_shuffle() {
  emulator::shuffle(scheduler.whole_warp, operands.words, operands.source_lanes, operands.words);
  give_words();
}

void run_uniform() {
  scheduler.block.check_uniform(running.thread, scheduler.whole_warp, operands.words, warp_site());
  give_words();
}

void run_ballot() {
  const std::array<uint64_t, 2> votes{emulator::ballot(scheduler.whole_warp, operands.words)};
  scheduler.results.fill(__builtin_bit_cast(SwitchValue, votes));
}

template <bool kTransposed>
void run_ldmatrix() {
  emulator::ldmatrix_x4<kTransposed>(operands.a, scheduler.results);
}

template <bool kBf16>
void run_mma() {
  emulator::mma_m16n8k16<kBf16>(scheduler.matrix_unit, operands.a, operands.b, operands.c, scheduler.results);
  scheduler.block.count_mma(running.thread, warp_site());
}

template <bool kBf16>
void run_mfma() {
  emulator::mfma_16x16x16<kBf16>(scheduler.matrix_unit, operands.a_of_mfma, operands.b, operands.c,
                                 scheduler.results);
  scheduler.block.count_mma(running.thread, warp_site());
}

}  // namespace

uint32_t shuffle(uint32_t value, int source_lane, Location location) {
  scheduler.block.check_shuffle(running.thread, scheduler.whole_warp, source_lane, site_of(location));
  const int lane = running_lane();
  operands.words[lane] = value;
  operands.source_lanes[lane] = source_lane;
  return converge<uint32_t>(run_shuffle, location);
}

int uniform(int value, Location location) {
  operands.words[running_lane()] = value;
  return converge<int>(run_uniform, location);
}

uint64_t ballot(bool vote, Location location) {
  operands.words[running_lane()] = vote ? 1 : 0;
  return converge<uint64_t>(run_ballot, location);
}

template <bool kTransposed>
Fragment ldmatrix_x4(const void* row, Location location) {
  row = check_shared<sizeof(Fragment), Access::read>(row, location);
  std::memcpy(&operands.a[running_lane()], row, sizeof(Fragment));
  return converge<Fragment>(run_ldmatrix<kTransposed>, location);
}

template <bool kBf16>
Fragment mma_m16n8k16(Fragment a, uint64_t b, Fragment c, Location location) {
  const int lane = running_lane();
  operands.a[lane] = a;
  operands.b[lane] = b;
  operands.c[lane] = c;
  return converge<Fragment>(run_mma<kBf16>, location);
}

template <bool kBf16>
Fragment mfma_16x16x16(uint64_t a, uint64_t b, Fragment c, Location location) {
  const int lane = running_lane();
  operands.a_of_mfma[lane] = a;
  operands.b[lane] = b;
  operands.c[lane] = c;
  return converge<Fragment>(run_mfma<kBf16>, location);
}

template Fragment ldmatrix_x4<false>(const void*, Location);
template Fragment ldmatrix_x4<true>(const void*, Location);
template Fragment mma_m16n8k16<false>(Fragment, uint64_t, Fragment, Location);
template Fragment mma_m16n8k16<true>(Fragment, uint64_t, Fragment, Location);
template Fragment mfma_16x16x16<false>(uint64_t, uint64_t, Fragment, Location);
template Fragment mfma_16x16x16<true>(uint64_t, uint64_t, Fragment, Location);

}  // namespace attncheck::emulator::source
