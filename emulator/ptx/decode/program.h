// A kernel, decoded: each instruction is a function that runs it for a whole warp.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "emulator/ptx/errors.h"

namespace attncheck::emulator::ptx {

inline constexpr int kLanes = 32;

// A register or a constant. Either holds a word for each lane, of 64 bits if it is wide and otherwise of 32.
// A narrower value, or a predicate, lies in the word's low bits, and the other bits mean nothing.
class Ref {
 public:
  Ref() = default;
  Ref(uint32_t place, bool wide, bool constant)
      : bits_(place << 2U | (wide ? 2U : 0U) | (constant ? 1U : 0U)) {}

  // Of a register, its number until registers are allocated. After that, and of a constant, an offset in
  // bytes.
  uint32_t place() const { return bits_ >> 2U; }
  bool is_wide() const { return (bits_ & 2U) != 0; }
  bool is_constant() const { return (bits_ & 1U) != 0; }
  int bytes() const { return is_wide() ? 8 * kLanes : 4 * kLanes; }
  bool operator==(const Ref&) const = default;

 private:
  uint32_t bits_ = 0;
};

// What the warp must do besides calling the instruction's function.
enum class Flow : uint8_t {
  plain,
  poll,  // reads what another thread may change, so a loop around it may be waiting
  branch,
  exit,
  // The lanes wait for each other:
  members,    // those in the mask that is the last operand, at any instruction of the same form
  warp,       // all that have not ended, likewise
  aligned,    // all that have not ended, at this instruction
  full_warp,  // all 32, at this instruction
};

enum class Guard : uint8_t { none, if_true, if_false };

class Warp;
struct SharedLayout;
struct Instruction;

// It may write its outputs in every lane: the warp puts back those of the lanes that do not take part.
using Handler = void (*)(const Instruction&, Warp&);

// An index into Program::locations.
using Location = uint32_t;

struct Instruction {
  static constexpr int kMostOperands = 14;  // of an mma
  static constexpr int kMostOutputs = 4;

  template <class Detail>
  Detail detail() const {
    Detail value;
    std::memcpy(static_cast<void*>(&value), detail_bytes.data(), sizeof value);
    return value;
  }

  template <class Detail>
  Instruction& with(const Detail& value) {
    static_assert(sizeof value <= sizeof detail_bytes);
    std::memcpy(detail_bytes.data(), &value, sizeof value);
    return *this;
  }

  Handler run = nullptr;
  Flow flow = Flow::plain;
  Guard guard = Guard::none;
  uint8_t steps = 0;  // 1 for the first of the instructions that a statement of PTX becomes
  uint8_t output_count = 0;
  Ref predicate;
  std::array<Ref, kMostOperands> operands;   // the outputs, and then the inputs
  std::array<std::byte, 16> detail_bytes{};  // its modifiers, in a struct that the handler knows
  uint8_t operand_count = 0;
  uint8_t unread_outputs = 0;  // a bit for each whose register no other instruction reads
  uint16_t form = 0;           // of its statement, in Program::forms
  Location location = 0;
  int ptx_line = 0;
  int32_t statement = -1;  // in the listing
};

struct BranchTarget {
  uint32_t index;
};

struct alignas(64) RegisterLine {
  std::array<std::byte, 4 * kLanes> bytes;
};

struct Program {
  // Every warp's registers begin with these, for lanes that meet at different instructions.
  static constexpr int kScratchRegisters = 6;

  struct Link {
    std::string_view file;
    int line;
    Location caller;  // 0 in the kernel itself
  };

  static constexpr std::string_view kNoSource = KernelListing::kNoSource;

  CallChain chain_of(Location location) const;
  bool is_in_source(Location location) const { return locations[location].file != kNoSource; }

  CodeSpot spot_of(Location location, int32_t statement = -1) const {
    return {listing->id, static_cast<int32_t>(location), statement};
  }

  std::shared_ptr<const KernelListing> listing;  // as compiled. Its places are the locations
  std::vector<Instruction> code;
  std::vector<RegisterLine> constants;
  std::vector<std::string> forms{""};    // opcodes with their modifiers. The first stands for none
  std::vector<Link> locations;           // the first stands for none
  const SharedLayout* shared = nullptr;  // the module's
  int register_bytes = 0;                // of a warp
  int undefined_bytes = 0;               // the first of those, which may be read before they are written
  int local_bytes = 0;                   // of a thread
};

// Gives registers whose lives do not overlap the same place, so that a warp's fit in the host's cache.
void allocate_registers(Program& program, uint32_t registers);

}  // namespace attncheck::emulator::ptx
