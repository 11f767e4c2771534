// What a trace must know of each instruction, which its handler does not say.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "emulator/ptx/decode/program.h"
#include "emulator/ptx/text/types.h"

namespace attncheck::emulator::ptx::tracing {

enum class Family : uint8_t {
  bits,      // integers, logic and moves
  floating,  // its outputs are floating-point numbers, or come from them
  select,
  shuffle,
  transpose,
  mma,
  memory,  // perhaps: it may also only prepare for an access
  copy,    // cp.async
  opaque,  // its outputs carry no tag
};

// `pick` gives one of its inputs, as min does.
enum class Operation : uint8_t { other, move, add, sub, mul, mad, div, shl, shr, bit_or, pick, permute };

struct Meaning {
  CodeSpot spot;
  std::string opcode;
  Family family = Family::bits;
  Operation operation = Operation::other;
  Type from = Type::b32, to = Type::b32;  // of its inputs, and of its output
  bool is_transposed = false;             // an ldmatrix
};

// One for each of the program's instructions.
std::vector<Meaning> meanings_of(const Program& program);

}  // namespace attncheck::emulator::ptx::tracing
