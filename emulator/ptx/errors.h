// How a launch can go wrong. Only a Fault or a Race is the kernel's own doing.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/device_error.h"
#include "core/kernel_code.h"

namespace attncheck::emulator::ptx {

struct SourceLine {
  std::string
      file;  // as the compiler gave it. Without line information it is "PTX", and the line is the PTX's
  int line = 0;
  auto operator<=>(const SourceLine&) const = default;
};

// An instruction's own line, and then the line of each call that it was inlined into or called from.
using CallChain = std::vector<SourceLine>;

// "tiles.h:12 < flash.h:76 < attention.cu:30": without folders, so that it is the same on every machine.
std::string to_string(const CallChain& chain);

// A mangled name can fill a screen. This is its last part before any template arguments.
std::string_view short_name(std::string_view name);

// The whole name as the source has it.
std::string demangled(const std::string& name);

enum class FaultKind : uint8_t {
  invalid_access,  // outside a tensor, or outside shared, local or parameter memory
  misaligned,
  unwritten_read,  // of shared memory, if what the kernel stores depends on it
  divergence,      // at a barrier or a warp instruction
  deadlock,
  trap,  // a trap instruction, or a failed assert
};

// The kernel did what hardware leaves undefined or refuses. The message holds all of the fields.
struct Fault : gpu::Error {
  Fault(FaultKind fault_kind, const std::string& message) : gpu::Error(message), kind(fault_kind) {}

  FaultKind kind;
  CallChain chain;
  CodeSpot spot;
  std::array<int, 3> block{};
  int thread = 0;      // its index in the block, with x running fastest
  std::string tensor;  // for an access to global memory, the tensor that is nearest, if one is near
};

// Two threads touched one byte of shared memory with no barrier in between, and one of them wrote it. Or a
// thread touched a byte that a cp.async, which is then the other place, was still to write. Or two warps
// fell out of step, and paired one __syncthreads with another.
struct Race {
  CallChain first, second;        // first <= second, so the pair does not depend on which thread ran first
  std::string message;            // of the first time that it was seen
  std::array<CodeSpot, 2> spots;  // likewise: the later access, and the earlier
};

// The interpreter cannot say whether the kernel is right. The message says what to do about it.
struct CannotRun : gpu::Error {
  enum class Reason : uint8_t {
    bad_ptx,      // the text is not PTX, or passes a limit of the parser
    unsupported,  // an instruction, a directive or a target
    budget,       // the steps are spent
  };

  CannotRun(Reason why, const std::string& message) : gpu::Error(message), reason(why) {}

  Reason reason;
  std::vector<Race> races;  // that were seen before a budget was spent. One of them may be why it was
};

// The card would refuse the launch, as it does a block of too many threads. Nothing has run.
struct LaunchRefused : gpu::Error {
  using gpu::Error::Error;
};

}  // namespace attncheck::emulator::ptx
