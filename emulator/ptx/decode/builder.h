// A program as it is decoded, and the names that are in scope.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "emulator/ptx/decode/program.h"
#include "emulator/ptx/text/contents.h"

namespace attncheck::emulator::ptx {

// A register, or a variable with its address in its space.
struct Symbol {
  Space space;
  Type type;
  uint64_t address;  // of a register, its number
  int range = 0;     // as in a Declaration
};

// The texts that replace some statements, by their places in the listing.
using Edits = std::map<int32_t, std::string>;

class ProgramBuilder {
 public:
  ProgramBuilder(const Module::Contents& module, const SharedLayout& layout, Edits edits);

  const Module::Contents& module() const { return module_; }
  std::vector<Instruction>& code() { return program_.code; }

  Ref constant(uint64_t bits, bool wide);
  Ref temporary(bool wide) { return {registers_++, wide, false}; }
  Ref carry_flag() const { return carry_; }
  Location location(std::string_view file, int line, Location caller);
  uint16_t form(std::string_view text);

  // Starts the next statement, whose text has no semicolon. Gives the text that replaces it, or null.
  const std::string* start_statement(std::string_view text, Location location, int column, bool has_no_line);
  int32_t statement() const { return statements_ - 1; }

  // Of the statement that is being decoded: " at k.cu:7", or nothing without line information.
  std::string source_place() const;

  // Gives a function's register or variable its place. Local memory is a stack.
  Symbol declare(const Declaration& declaration, int line);
  int64_t stack_top() const { return stack_top_; }
  void pop_stack(int64_t top) { stack_top_ = top; }

  std::optional<Symbol> find_module_variable(std::string_view name) const;

  // Each call's function is decoded anew, so the same text can count many times.
  void count_text(const Function& function);

  Program finish(const std::string& kernel);  // with a listing, unless there were edits

 private:
  uint64_t shared_offset(const Declaration& declaration) const;

  const Module::Contents& module_;
  const SharedLayout& layout_;
  Edits edits_;
  Program program_;
  KernelListing listing_;
  int32_t statements_ = 0;
  Location current_ = 0;
  uint32_t registers_ = 0;
  Ref carry_ = temporary(false);
  int64_t stack_top_ = 0;
  int64_t text_bytes_ = 0;
  std::map<std::pair<uint64_t, bool>, Ref> constants_;
  std::unordered_map<std::string_view, uint16_t> forms_;
  std::map<std::tuple<int, Location, std::string_view>, Location> locations_;
};

// The nested scopes of one function.
class Scopes {
 public:
  explicit Scopes(ProgramBuilder& builder) : builder_(builder) {}

  size_t depth() const { return scopes_.size(); }
  void open(int line);
  void close();

  void add(std::string_view name, const Symbol& symbol);
  std::optional<Symbol> find(std::string_view name) const;

  // The label stands before the next instruction. A branch may come before its label.
  void add_label(std::string_view name, int line);
  void branch_to(std::string_view label, size_t instruction);

 private:
  struct Scope {
    std::unordered_map<std::string_view, Symbol> names, ranges;
    std::unordered_map<std::string_view, uint32_t> labels;
    std::vector<std::pair<std::string_view, size_t>> branches;
    int64_t stack_top = 0;
  };

  ProgramBuilder& builder_;
  std::vector<Scope> scopes_;
};

}  // namespace attncheck::emulator::ptx
