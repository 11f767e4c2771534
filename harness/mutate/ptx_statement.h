// One statement of a kernel's listing, taken apart.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/text.h"

namespace attncheck {

// Views of a statement's text, for a pass over a whole kernel: one object reads them all, and copies nothing.
struct StatementWords {
  std::string_view guard;                  // without its @
  std::string_view name;                   // the opcode with its modifiers
  std::vector<std::string_view> operands;  // a vector or an address is one

  // Of an edit's text, it reads the first statement.
  void read(std::string_view text);

  std::string_view opcode() const { return name.substr(0, name.find('.')); }
  std::string_view operand(size_t index) const { return index < operands.size() ? operands[index] : ""; }
};

// "@!%p1 setp.lt.s32 %p2, %r1, 4" has the guard "!%p1", the opcode "setp" and the modifiers "lt" and "s32".
struct PtxStatement {
  std::string guard;
  std::string opcode;
  Names modifiers;
  Names operands;  // a vector or an address is one

  // Of an edit's text, it reads the first statement.
  static PtxStatement parse(std::string_view text);

  bool has(std::string_view modifier) const { return contains(modifiers, modifier); }
  bool is_one_of(std::initializer_list<std::string_view> opcodes) const;
  std::string name() const;  // the opcode with its modifiers
  std::string text() const;

  Names written_registers() const;
  Names read_registers() const;  // with the guard's
};

// The names in an operand, such as %r1 and %r2 in "{%r1, %r2}".
Names names_in(std::string_view operand);

}  // namespace attncheck
