// What the first pass over a module finds. The bodies of functions stay text until a launch needs them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "core/kernel_code.h"
#include "emulator/device/allocations.h"
#include "emulator/ptx/module.h"
#include "emulator/ptx/text/syntax.h"

namespace attncheck::emulator::ptx {

struct Program;

struct Function {
  std::vector<Declaration> results, parameters;
  std::string_view body;            // with its braces; empty if the function is only declared
  int line = 0;                     // of the body
  std::vector<Declaration> shared;  // that the body declares
  int64_t local_bytes = 0;
  std::set<std::string_view> names_used;  // of the module's functions and shared variables
};

// A variable outside any function. A shared one has an address only in a kernel.
struct ModuleVariable : Declaration {
  uint64_t address = 0;  // the host's for a global variable, and an offset for a constant one
};

// Where a kernel's shared variables lie. A declaration is known by the place of its name in the text.
// They have gaps between them, which a card's have not, so that an overrun of one does not land in the next.
struct SharedLayout {
  struct Array {
    std::string_view name;
    int offset, bytes;
  };

  struct Gap {
    int first, end;
  };

  std::vector<Array> arrays;  // of a stated size, in order
  std::vector<Gap> gaps;      // after each that something follows
  int added_bytes = 0;        // by the gaps
  std::map<const char*, int> offsets;
  int dynamic_offset = 0;
};

struct Module::Contents {
  std::string text;
  int target = 0;
  std::map<int64_t, std::string_view> files;
  std::unordered_map<std::string_view, Function> functions;
  std::unordered_map<std::string_view, ModuleVariable> module_variables;

  std::vector<Kernel> kernels;
  std::vector<SharedLayout> layouts;  // by kernel

  std::vector<Variable> variables;
  std::vector<std::vector<std::byte>> memory;  // of the variables
  std::byte* constant_bank = nullptr;
  Allocations allocations;  // likewise

  std::mutex decoding;
  std::optional<ModuleOutline> outline;  // once one of several kernels is decoded
  std::map<const Kernel*, std::shared_ptr<const Program>> programs;
  std::map<const Kernel*, std::pair<std::map<int32_t, std::string>, std::shared_ptr<const Program>>>
      edited_programs;  // each with its edits
};

// Fills in `contents` from its text.
void parse_module(Module::Contents& contents);

// Decodes no instruction, so it accepts any body.
ModuleOutline outline_of(const Module::Contents& contents);

// Gives a module's variables their memory and their first values.
class VariableParser {
 public:
  explicit VariableParser(Module::Contents& contents) : contents_(contents) {}

  // Reads from the first name of a declaration to its semicolon.
  void parse(Lexer& lexer, const Storage& storage, bool is_extern);

 private:
  std::vector<std::byte> parse_initializer(Lexer& lexer, Type type) const;
  uint64_t parse_value(Lexer& lexer, Type type) const;
  uint64_t parse_address(Lexer& lexer) const;
  std::byte* allocate(int64_t bytes, int alignment, int line);
  std::byte* place(ModuleVariable& variable, int line);

  Module::Contents& contents_;
  int64_t bytes_ = 0;
  int64_t constant_bytes_ = 0;
};

}  // namespace attncheck::emulator::ptx
