// The decoders of PTX's opcodes. Each file of this folder holds a family: what its instructions compute, and
// then how they are decoded.
#pragma once

#include <span>
#include <string_view>

#include "emulator/ptx/decode/statement.h"

namespace attncheck::emulator::ptx {

// Any statement but a branch, a call or a return.
void decode_instruction(Statement& statement);

struct Opcode {
  std::string_view name;
  void (*decode)(Statement&);
};

using Opcodes = std::span<const Opcode>;

Opcodes integer_opcodes();
Opcodes bit_opcodes();
Opcodes float_opcodes();        // for a statement with a floating-point type
Opcodes approximate_opcodes();  // for one with .approx or .full
Opcodes comparison_opcodes();
Opcodes conversion_opcodes();
Opcodes move_opcodes();
Opcodes memory_opcodes();
Opcodes atomic_opcodes();
Opcodes copy_opcodes();
Opcodes barrier_opcodes();
Opcodes warp_opcodes();
Opcodes matrix_opcodes();
Opcodes tile_opcodes();
Opcodes memory_barrier_opcodes();

// What other families, and the decoding of operands, build on.

Handler move_handler(bool wide);
Handler not_handler(bool wide);
Handler logic_handler(int which, bool wide);  // and, or, xor
Handler narrow_handler();                     // from 64 bits to 32
Handler widen_handler(bool is_signed);        // from 32 bits to 64
Handler extend_handler(Type type);            // from 8 or 16 bits to 32
Ref compute_equal(Statement& statement, Ref a, Ref b);
Ref read_special_register(Statement& statement, std::string_view name, Type type);
void emit_fence(Statement& statement);
void emit_trap(Statement& statement);
void decode_copy_arrival(Statement& statement);  // cp.async.mbarrier

void decode_microscaling(Statement& statement, Type to, Type from);  // cvt with e2m1x2 or ue8m0x2

// Plain accesses of 2 or 4 bytes.
Ref emit_load(Statement& statement, Space space, int bytes, Ref address);
void emit_store(Statement& statement, Space space, int bytes, Ref address, Ref value);

// An mma.m16n8k16. It has four outputs, and its inputs are four registers of A, two of B and four of C.
void emit_mma(Statement& statement, Type factor, Type sum, const Refs& outputs, const Refs& inputs);

// A call of a function that the driver supplies. `addresses` are those of its results and then its arguments.
void decode_system_call(Statement& statement, std::string_view name, const Refs& addresses);

}  // namespace attncheck::emulator::ptx
