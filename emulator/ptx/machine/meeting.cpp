// How the lanes of a warp meet for a barrier or a warp instruction.
#include <fmt/core.h>

#include <algorithm>

#include "emulator/ptx/machine/thread_block.h"
#include "emulator/ptx/machine/warp.h"
#include "emulator/ptx/trace/block_trace.h"

namespace attncheck::emulator::ptx {
namespace {

Ref member_mask(const Instruction& instruction) {
  return instruction.operands[instruction.operand_count - 1];
}

bool have_same_form(const Instruction& a, const Instruction& b) {
  return a.run == b.run && a.flow == b.flow && a.detail_bytes == b.detail_bytes &&
         a.operand_count == b.operand_count;
}

}  // namespace

// The usual case: the warp has not parted, and the instruction names all of it.
bool Warp::is_whole_meeting(const Instruction& instruction, Mask lanes) const {
  if (instruction.flow == Flow::full_warp) return lanes == kAllLanes;
  if (lanes != live_ || instruction.flow != Flow::members) return lanes == live_;
  const uint32_t* const masks = this->lanes(member_mask(instruction));
  return (lanes_where([&](int lane) { return (masks[lane] & lanes) == lanes; }) & lanes) == lanes;
}

// PTX promises an order of memory accesses only at barriers. But lanes that have met are in step on a card,
// and kernels rely on that, so every meeting counts as one.
void Warp::execute_meeting(const Instruction& instruction, Mask lanes) {
  Clocks& clocks = block_.shared().clocks();
  if (lanes == live_) {
    clocks.sync_warp(index_);
  } else {
    clocks.sync_lanes(index_, lanes);
  }
  execute(instruction, lanes);
}

Mask Warp::lanes_wanted(const Instruction& instruction, int lane) const {
  if (instruction.flow == Flow::full_warp) return kAllLanes;
  if (instruction.flow != Flow::members) return live_;
  const Mask members = lanes(member_mask(instruction))[lane];
  if ((members & bit_of(lane)) == 0) {
    block_.fail(
        FaultKind::divergence, thread(lane), instruction.location,
        fmt::format("divergent warp: lane {} is not in its own member mask, {:#010x}", lane, members));
  }
  return members & live_;
}

// Those of `wanted` that wait for the same meeting as `path` does.
Mask Warp::lanes_come(const Path& path, Mask wanted) const {
  const Instruction& instruction = program_.code[path.next];
  Mask come = 0;
  for (const Path& other : paths_) {
    const Instruction& theirs = program_.code[other.next];
    if (other.state != Path::State::waiting ||
        (instruction.flow >= Flow::aligned ? other.next != path.next : !have_same_form(instruction, theirs)))
      continue;
    for_lanes(other.lanes & wanted,
              [&](int lane) { come |= lanes_wanted(theirs, lane) == wanted ? bit_of(lane) : 0; });
  }
  return come;
}

// Lanes at different instructions have different registers, so their operands pass through the scratch
// registers.
void Warp::hold_meeting(uint32_t at, Mask lanes) {
  std::vector<Path> members;
  for (Path& path : paths_) {
    if ((path.lanes & lanes) != 0) members.push_back({path.next, path.lanes & lanes});
    path.lanes &= ~lanes;
  }
  std::erase_if(paths_, [](const Path& path) { return path.lanes == 0; });
  for (const Path& member : members) paths_.push_back({member.next + 1, member.lanes});
  if (std::ranges::count(members, at, &Path::next) == std::ssize(members)) {
    execute_meeting(program_.code[at], lanes);
    return;
  }

  Instruction joint = program_.code[at];
  for (int i = 0; i < joint.operand_count; ++i) {
    const Ref scratch(i * 8 * kLanes, joint.operands[i].is_wide(), false);
    joint.operands[i] = scratch;
    for (const Path& member : members)
      copy_lanes(this->lanes(scratch), this->lanes(program_.code[member.next].operands[i]), scratch.is_wide(),
                 member.lanes);
  }
  execute_meeting(joint, lanes);
  for (const Path& member : members) {
    if (trace_ != nullptr) trace_->forget(program_.code[member.next], member.lanes);
  }
  for (int i = 0; i < joint.output_count; ++i) {
    const Ref scratch = joint.operands[i];
    for (const Path& member : members)
      copy_lanes(this->lanes(program_.code[member.next].operands[i]), this->lanes(scratch), scratch.is_wide(),
                 member.lanes);
  }
}

bool Warp::hold_next_meeting() {
  for (const Path& path : paths_) {
    for (Mask rest = path.state == Path::State::waiting ? path.lanes : 0; rest != 0;) {
      const Mask wanted = lanes_wanted(program_.code[path.next], first_of(rest));
      const Mask come = lanes_come(path, wanted);
      if (come == wanted) {
        hold_meeting(path.next, wanted);
        return true;
      }
      rest &= ~come;
    }
  }
  return false;
}

void Warp::fail_to_meet() const {
  const Path& path = *std::ranges::min_element(paths_, {}, &Path::next);
  const Instruction& instruction = program_.code[path.next];
  const Mask wanted = lanes_wanted(instruction, first_of(path.lanes));
  const int absent = first_of(wanted & ~lanes_come(path, wanted));
  const auto other =
      std::ranges::find_if(paths_, [&](const Path& p) { return (p.lanes & bit_of(absent)) != 0; });
  const std::string instead = other == paths_.end() ? "has ended, or is not in the block"
                              : other->next == path.next
                                  ? "has another member mask"
                                  : "waits at " + block_.describe(program_.code[other->next].location);
  block_.fail(FaultKind::divergence, thread(first_of(path.lanes)), instruction.location,
              fmt::format("divergent warp: this instruction waits for lane {}, which {}", absent, instead));
}

}  // namespace attncheck::emulator::ptx
