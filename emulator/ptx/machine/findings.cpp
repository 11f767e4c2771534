// What a Grid does with its blocks' faults, races and reads of unwritten memory.
#include <fmt/core.h>

#include <algorithm>

#include "core/keyed_random.h"
#include "emulator/ptx/machine/grid.h"
#include "emulator/ptx/machine/thread_block.h"

namespace attncheck::emulator::ptx {
namespace {

constexpr size_t kMostRaces = 256;
constexpr int kOtherOrders = 4;  // that are tried, to see whether a wave's effect depends on the order
constexpr std::byte kLargeByte{0x71};
constexpr std::byte kNegativeByte{0xf1};

}  // namespace

std::string Grid::message(const Index& block, int thread, Location location, const std::string& what) const {
  return fmt::format("kernel {}, block ({},{},{}), thread {} at {}: {}", short_name(launch_.kernel), block[0],
                     block[1], block[2], thread, to_string(program_.chain_of(location)), what);
}

Fault Grid::fault(FaultKind kind, const Index& block, int thread, Location location,
                  const std::string& what) const {
  std::string text = message(block, thread, location, what);
  if (!result_.races.empty()) {
    text += ". An earlier race may be the cause: " + result_.races.front().message;
  } else if (kind != FaultKind::unwritten_read && !unwritten_reads_.empty()) {
    text += ". Before that, shared memory that no thread had written was read at " +
            to_string(program_.chain_of(unwritten_reads_.begin()->first));
  }
  Fault fault(kind, text);
  fault.chain = program_.chain_of(location);
  fault.spot = program_.spot_of(location);
  fault.block = block;
  fault.thread = thread;
  return fault;
}

void Grid::add_race(const Index& block, int thread, Location location, Location other,
                    const std::string& what) {
  if (races_.size() == kMostRaces || !races_.insert(std::minmax(location, other)).second) return;
  Race race{program_.chain_of(location),
            program_.chain_of(other),
            message(block, thread, location, what),
            {program_.spot_of(location), program_.spot_of(other)}};
  if (race.second < race.first) std::swap(race.first, race.second);
  result_.races.push_back(std::move(race));
}

void Grid::add_race(const Index& block, const Conflict& conflict) {
  const Conflict::Side& later = conflict.later;
  const Conflict::Side& earlier = conflict.earlier;
  if (races_.size() == kMostRaces || races_.contains(std::minmax(later.location, earlier.location))) return;
  const std::string place = to_string(program_.chain_of(earlier.location));
  const char* const verb = later.writes ? "writes" : "reads";
  add_race(
      block, later.thread, later.location, earlier.location,
      conflict.is_copy_in_flight
          ? fmt::format(
                "missing wait: {} shared byte {} while a cp.async by thread {} at {} is in flight to it",
                verb, conflict.offset, earlier.thread, place)
          : fmt::format("shared-memory race: {} byte {}, which thread {} {} at {} with no barrier in between",
                        verb, conflict.offset, earlier.thread, earlier.writes ? "wrote" : "read", place));
}

void Grid::note_race(const Index& block, const Conflict& conflict) {
  if (rerun_) return;
  const bool reads_later = !conflict.later.writes;
  if (!conflict.has_strong_write || (!reads_later && conflict.earlier.writes))
    return add_race(block, conflict);
  const Location read = (reads_later ? conflict.later : conflict.earlier).location;
  const Location write = (reads_later ? conflict.earlier : conflict.later).location;
  held_races_.try_emplace({read, write}, block, conflict);
}

void Grid::settle_held_races() {
  for (const auto& [places, seen] : held_races_) {
    if (!guesses_.contains(places.first)) add_race(seen.first, seen.second);
  }
  held_races_.clear();
}

void Grid::note_split_barrier(const Index& block, int thread, Location location, Location other) {
  if (rerun_ || races_.contains(std::minmax(location, other))) return;
  add_race(block, thread, location, other,
           fmt::format("divergent barrier: its warp waits here while another waits at {}, and the two do not "
                       "pass the same number of barriers",
                       to_string(program_.chain_of(other))));
}

// The large numbers are finite in fp16, bf16 and fp32, and of either sign. Unlike NaN, they win a maximum or
// a minimum, and give 0 when multiplied by 0. The integer 1 is a flag that is set.
uint32_t Grid::note_unwritten_read(const Index& block, Location location, int thread, uint32_t offset) {
  constexpr uint32_t kEachByte = 0x01010101;
  if (!rerun_) unwritten_reads_.try_emplace(location, UnwrittenRead{block, thread, offset});
  if (!rerun_ || (!rerun_->refills_all && rerun_->refilled != location))
    return kEachByte * static_cast<uint32_t>(kPoison);
  if (rerun_->fill == Fill::one) return 1;
  const bool is_positive = KeyedRandom(options_.seed + offset).chance(0.5) == (rerun_->fill == Fill::large);
  return kEachByte * static_cast<uint32_t>(is_positive ? kLargeByte : kNegativeByte);
}

// To copy unwritten bytes, such as a struct's padding, into scratch memory is not to use them. They arrive as
// NaN, so a later use shows in the outputs. So in scratch memory, all the bytes of the fills count as one.
uint64_t Grid::undo_stores() {
  return journal_.undo([&](const std::byte* address, std::byte value) {
    if (value > std::byte{1} && value != kLargeByte && value != kNegativeByte) return value;
    return options_.is_scratch && options_.is_scratch(address) ? kPoison : value;
  });
}

// Runs a wave again, and then puts global memory back as it was.
Grid::Outcome Grid::run_again(const Wave& wave, const Rerun& rerun) {
  constexpr int64_t kSpareSteps = 1 << 22;  // a wave that takes much longer than before has been led astray
  const int64_t steps_after = std::exchange(result_.steps, wave.steps_before);
  rerun_ = rerun;
  step_limit_ = steps_after + 4 * (steps_after - wave.steps_before) + kSpareSteps;
  journal_.clear();
  Outcome outcome;
  try {
    run_wave(wave.first);
    outcome.steps = result_.steps;
  } catch (const gpu::Error&) {
    outcome.has_failed = true;
  }
  outcome.effect = undo_stores();
  rerun_.reset();
  step_limit_ = options_.step_budget;
  result_.steps = steps_after;
  return outcome;
}

// Gives the place of a read that matters, or 0.
Location Grid::find_used_read(const Wave& wave, uint64_t effect, Fill fill) {
  const auto differs = [&](const Outcome& outcome) { return outcome.has_failed || outcome.effect != effect; };
  const Outcome refilled = run_again(wave, {.refills_all = true, .fill = fill});
  if (!differs(refilled)) return 0;
  // Other bytes may only have steered a branch, and so changed the order of the warps, and so of their
  // atomics.
  const bool is_reordered = !refilled.has_failed && refilled.steps != result_.steps;
  for (int64_t order = 1; is_reordered && order <= kOtherOrders; ++order) {
    if (differs(run_again(wave, {.order = order}))) return 0;
  }
  for (const auto& [location, read] : unwritten_reads_) {
    if (differs(run_again(wave, {.refilled = location, .fill = fill}))) return location;
  }
  return races_.empty() ? unwritten_reads_.begin()->first : 0;  // only several together matter
}

// Kernels often read unwritten padding, and throw it away. So such a read is a fault only if what the blocks
// write to global memory depends on it: they are run again, with other bytes in its place.
void Grid::check_unwritten_reads(const Wave& wave) {
  for (const auto& [one, other] : races_) {  // a read that comes too soon is reported as the race that it is
    unwritten_reads_.erase(one);
    unwritten_reads_.erase(other);
  }
  if (unwritten_reads_.empty() || !journal_.is_whole()) return;
  const uint64_t effect = undo_stores();
  Journal first_run = std::exchange(journal_, {});
  Location location = find_used_read(wave, effect, Fill::large);
  bool has_new_read = false;  // the other fills cost a run each, so a read gets them once in a launch
  for (const auto& [place, read] : unwritten_reads_) has_new_read |= fully_refilled_.insert(place).second;
  for (const Fill fill : {Fill::negated, Fill::one}) {
    if (location == 0 && has_new_read) location = find_used_read(wave, effect, fill);
  }
  first_run.redo();
  if (location == 0) return;
  const UnwrittenRead& read = unwritten_reads_.at(location);
  throw fault(
      FaultKind::unwritten_read, read.block, read.thread, location,
      fmt::format("unwritten shared memory: reads byte {} before any thread has written it, and what the "
                  "kernel stores depends on such reads",
                  read.offset));
}

}  // namespace attncheck::emulator::ptx
