#include "emulator/ptx/decode/builder.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <utility>

#include "core/keyed_random.h"
#include "emulator/ptx/machine/addresses.h"
#include "emulator/ptx/text/limits.h"

namespace attncheck::emulator::ptx {

ProgramBuilder::ProgramBuilder(const Module::Contents& module, const SharedLayout& layout, Edits edits)
    : module_(module), layout_(layout), edits_(std::move(edits)) {
  program_.locations.emplace_back();
  program_.shared = &layout;
}

Ref ProgramBuilder::constant(uint64_t bits, bool wide) {
  if (!wide) bits = static_cast<uint32_t>(bits);
  std::vector<RegisterLine>& lines = program_.constants;
  const size_t place = lines.size() * sizeof(RegisterLine);
  const auto [entry, is_new] = constants_.try_emplace({bits, wide}, static_cast<uint32_t>(place), wide, true);
  if (is_new) {
    const size_t word = wide ? 8 : 4;
    RegisterLine line{};
    for (size_t at = 0; at < line.bytes.size(); at += word) std::memcpy(&line.bytes[at], &bits, word);
    lines.insert(lines.end(), wide ? 2 : 1, line);
  }
  return entry->second;
}

Location ProgramBuilder::location(std::string_view file, int line, Location caller) {
  const auto [entry, is_new] = locations_.try_emplace({line, caller, file}, program_.locations.size());
  if (is_new) program_.locations.push_back({file, line, caller});
  return entry->second;
}

uint16_t ProgramBuilder::form(std::string_view text) {
  if (program_.forms.size() > UINT16_MAX) return 0;
  const auto [entry, is_new] = forms_.try_emplace(text, program_.forms.size());
  if (is_new) program_.forms.emplace_back(text);
  return entry->second;
}

const std::string* ProgramBuilder::start_statement(std::string_view text, Location location, int column,
                                                   bool has_no_line) {
  current_ = location;
  ++statements_;
  if (!edits_.empty()) {
    const auto edit = edits_.find(statement());
    return edit == edits_.end() ? nullptr : &edit->second;
  }
  std::string& listed = listing_.text;
  const size_t offset = listed.size();
  bool is_after_blank = false;
  for (const char letter : text) {
    const bool is_blank = letter <= ' ';
    if (!is_blank && is_after_blank) listed += ' ';
    if (!is_blank) listed += letter;
    is_after_blank = is_blank;
  }
  listing_.statements.push_back({static_cast<int32_t>(offset), static_cast<int32_t>(listed.size() - offset),
                                 static_cast<int32_t>(location), column, has_no_line});
  return nullptr;
}

std::string ProgramBuilder::source_place() const {
  return current_ != 0 && program_.is_in_source(current_) ? " at " + to_string(program_.chain_of(current_))
                                                          : "";
}

uint64_t ProgramBuilder::shared_offset(const Declaration& declaration) const {
  const auto found = layout_.offsets.find(std::to_address(declaration.name.begin()));
  return found == layout_.offsets.end() ? layout_.dynamic_offset : found->second;
}

Symbol ProgramBuilder::declare(const Declaration& declaration, int line) {
  if (declaration.space == Space::reg) {
    const uint32_t first = registers_;
    registers_ += std::max(declaration.range, 1);
    if (registers_ > kMostRegisters) reject_text(line, fmt::format("more than {} registers", kMostRegisters));
    return {Space::reg, declaration.type, first, declaration.range};
  }
  if (declaration.space == Space::shared)
    return {Space::shared, declaration.type, shared_offset(declaration)};
  if (declaration.space != Space::local && declaration.space != Space::param)
    reject_unsupported(line, "the emulator has no global or constant variables inside a function");
  const int64_t offset = aligned_up(stack_top_, declaration.alignment);
  stack_top_ = offset + declaration.bytes;
  if (stack_top_ > kMostLocalBytes)
    reject_text(line, fmt::format("more than {} bytes of local memory", kMostLocalBytes));
  program_.local_bytes = std::max(program_.local_bytes, static_cast<int>(stack_top_));
  return {declaration.space, declaration.type, kLocalStart + offset};
}

std::optional<Symbol> ProgramBuilder::find_module_variable(std::string_view name) const {
  const auto found = module_.module_variables.find(name);
  if (found == module_.module_variables.end()) return std::nullopt;
  const ModuleVariable& variable = found->second;
  return Symbol{variable.space, variable.type,
                variable.space == Space::shared ? shared_offset(variable) : variable.address};
}

void ProgramBuilder::count_text(const Function& function) {
  text_bytes_ += std::ssize(function.body);
  if (text_bytes_ > kMostTextBytes)
    reject_text(function.line, "the kernel is too long once its calls are inlined");
}

Program ProgramBuilder::finish(const std::string& kernel) {
  allocate_registers(program_, registers_);
  if (!edits_.empty()) return std::move(program_);

  listing_.name = short_name(kernel);
  listing_.full_name = demangled(kernel);
  if (module_.outline) listing_.module = *module_.outline;
  KeyedRandom id = KeyedRandom(std::hash<std::string>()(listing_.text))(kernel);
  std::vector<std::string>& files = listing_.files;
  for (const Program::Link& link : program_.locations) {
    const auto file = static_cast<int32_t>(std::ranges::find(files, link.file) - files.begin());
    if (file == std::ssize(files)) id = id(files.emplace_back(link.file));
    listing_.places.push_back({file, link.line, static_cast<int32_t>(link.caller)});
    id = id[file][link.line][link.caller];
  }
  for (const KernelListing::Statement& statement : listing_.statements) id = id[statement.place];
  listing_.id = id.bits();
  program_.listing = std::make_shared<const KernelListing>(std::move(listing_));
  return std::move(program_);
}

void Scopes::open(int line) {
  if (depth() == kMostNesting) reject_text(line, "scopes are nested too deeply");
  scopes_.emplace_back().stack_top = builder_.stack_top();
}

void Scopes::close() {
  const Scope scope = std::move(scopes_.back());
  scopes_.pop_back();
  builder_.pop_stack(scope.stack_top);
  for (const auto& [label, index] : scope.branches) {
    Instruction& branch = builder_.code()[index];
    if (const auto found = scope.labels.find(label); found != scope.labels.end()) {
      branch.with(BranchTarget{found->second});
    } else if (scopes_.empty()) {
      reject_text(branch.ptx_line, fmt::format("there is no label {}", label));
    } else {
      branch_to(label, index);
    }
  }
}

void Scopes::add(std::string_view name, const Symbol& symbol) {
  (symbol.range > 0 ? scopes_.back().ranges : scopes_.back().names).insert_or_assign(name, symbol);
}

std::optional<Symbol> Scopes::find(std::string_view name) const {
  const std::string_view stem = name.substr(0, name.find_last_not_of("0123456789") + 1);
  int number = -1;
  std::from_chars(std::to_address(stem.end()), std::to_address(name.end()), number);
  for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
    if (const auto found = scope->names.find(name); found != scope->names.end()) return found->second;
    const auto range = number < 0 ? scope->ranges.end() : scope->ranges.find(stem);
    if (range != scope->ranges.end() && number < range->second.range)
      return Symbol{Space::reg, range->second.type, range->second.address + number};
  }
  return builder_.find_module_variable(name);
}

void Scopes::add_label(std::string_view name, int line) {
  if (!scopes_.back().labels.emplace(name, builder_.code().size()).second)
    reject_text(line, fmt::format("the label {} is defined twice", name));
}

void Scopes::branch_to(std::string_view label, size_t instruction) {
  scopes_.back().branches.emplace_back(label, instruction);
}

}  // namespace attncheck::emulator::ptx
