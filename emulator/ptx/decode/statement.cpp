#include "emulator/ptx/decode/statement.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>

#include "emulator/ptx/decode/builder.h"
#include "emulator/ptx/instructions/instructions.h"
#include "emulator/ptx/machine/addresses.h"

namespace attncheck::emulator::ptx {
namespace {

int place_among(std::string_view choices, std::string_view word) {
  for (int place = 0;; ++place) {
    const size_t space = choices.find(' ');
    if (choices.substr(0, space) == word) return place;
    if (space == std::string_view::npos) return -1;
    choices.remove_prefix(space + 1);
  }
}

}  // namespace

Statement::Statement(ProgramBuilder& builder, const Scopes& scopes, Lexer& lexer, const Operand& guard,
                     Location location)
    : builder_(builder), scopes_(scopes), token_(lexer.peek()), first_instruction_(builder.code().size()) {
  std::string_view rest = lexer.expect_name();
  blank_.form = builder.form(rest);
  opcode_ = rest.substr(0, rest.find('.'));
  for (rest.remove_prefix(opcode_.size()); !rest.empty(); rest.remove_prefix(modifiers_.back().size() + 1)) {
    if (modifiers_.size() == kMostOperands) reject_text(token_.line, "too many modifiers");
    modifiers_.push_back(rest.substr(1, rest.find('.', 1) - 1));
  }
  operands_ = parse_operands(lexer, opcode_ == "call");
  blank_.location = location;
  blank_.ptx_line = token_.line;
  blank_.statement = builder.statement();
  if (guard.name.empty()) return;
  blank_.predicate = register_of(symbol(guard.name), guard.name, Type::pred, Fit::exact);
  // A statement that becomes several instructions may change its own guard before the last of them.
  if (!operands_.empty() && (operands_[0].name == guard.name || operands_[0].second == guard.name))
    blank_.predicate = compute(move_handler(false), false, {blank_.predicate});
  blank_.guard = guard.negated ? Guard::if_false : Guard::if_true;
}

void Statement::reject(std::string_view why) const {
  reject_unsupported(token_.line, fmt::format("the emulator cannot run {}: {}", token_.text, why));
}

void Statement::need_target(int least) const {
  if (builder_.module().target < least) reject(fmt::format("it needs .target sm_{}", least));
}

bool Statement::has(std::string_view modifier) const { return std::ranges::count(modifiers_, modifier) > 0; }

bool Statement::take(std::string_view modifier) { return take_choice(modifier) == 0; }

int Statement::take_choice(std::string_view choices) {
  for (auto modifier = modifiers_.begin(); modifier != modifiers_.end(); ++modifier) {
    const int place = place_among(choices, *modifier);
    if (place < 0) continue;
    modifiers_.erase(modifier);
    return place;
  }
  return -1;
}

int Statement::need_choice(std::string_view choices) {
  const int place = take_choice(choices);
  if (place < 0) reject(fmt::format("it needs one of these modifiers: {}", choices));
  return place;
}

Type Statement::need_type(std::string_view choices) {
  const auto found = std::ranges::find_if(modifiers_, [](auto name) { return type_named(name).has_value(); });
  if (found == modifiers_.end() || place_among(choices, *found) < 0)
    reject(fmt::format("it needs one of these types: {}", choices));
  const Type type = *type_named(*found);
  modifiers_.erase(found);
  return type;
}

bool Statement::has_float_type() const {
  return std::ranges::any_of(modifiers_,
                             [](auto name) { return is_float(type_named(name).value_or(Type::pred)); });
}

const Operand& Statement::operand(size_t index) {
  if (index >= operands_.size()) reject("it has too few operands");
  used_.set(index);
  return operands_[index];
}

Symbol Statement::symbol(std::string_view name) const {
  const std::optional<Symbol> found = scopes_.find(name);
  if (!found) reject(fmt::format("it knows no register or variable {}", name));
  return *found;
}

int Statement::register_bits(size_t index) {
  const Operand& given = operand(index);
  const auto found = given.kind == Operand::Kind::name ? scopes_.find(given.name) : std::nullopt;
  return found && found->space == Space::reg ? bits_of(found->type) : 0;
}

uint64_t Statement::immediate(size_t index, uint64_t most) {
  const Operand& given = operand(index);
  if (given.kind != Operand::Kind::constant || is_float(given.constant.type) || given.constant.bits > most)
    reject(fmt::format("operand {} must be a constant from 0 to {}", index + 1, most));
  return given.constant.bits;
}

Ref Statement::register_of(const Symbol& symbol, std::string_view name, Type type, Fit fit) const {
  const int bits = bits_of(symbol.type);
  if (symbol.space != Space::reg || (bits != bits_of(type) && (fit == Fit::exact || bits < bits_of(type))))
    reject(fmt::format("{} is not a register of type .{}", name, name_of(type)));
  return {static_cast<uint32_t>(symbol.address), bits == 64, false};
}

Ref Statement::input_from(const Operand& operand, Type type, Fit fit) {
  if (operand.kind == Operand::Kind::constant) {
    const std::optional<uint64_t> bits = operand.constant.bits_as(type);
    if (!bits) reject(fmt::format("a constant does not suit the type .{}", name_of(type)));
    return constant(*bits, is_wide(type));
  }
  if (operand.kind != Operand::Kind::name || !operand.second.empty() ||
      (operand.negated && type != Type::pred))
    reject("an input must be a register or a constant");
  const std::optional<Symbol> found = scopes_.find(operand.name);
  if (found && found->space != Space::reg) {
    if (bits_of(type) < (found->space == Space::global ? 64 : 32) || is_float(type))
      reject(fmt::format("the address of {} does not suit the type .{}", operand.name, name_of(type)));
    return constant(found->address + operand.constant.bits, is_wide(type));
  }
  if (operand.constant.bits != 0) reject("only a variable or an address can have an offset");
  if (!found) return read_special_register(*this, operand.name, type);
  const Ref value = register_of(*found, operand.name, type, fit);
  if (operand.negated) return compute(not_handler(false), false, {value});
  return value.is_wide() && !is_wide(type) ? compute(narrow_handler(), false, {value}) : value;
}

Ref Statement::output_to(const Operand& operand, Type type, Fit fit) {
  if (operand.kind != Operand::Kind::name || operand.negated || operand.constant.bits != 0)
    reject("an output must be a register");
  if (operand.name == "_") return temporary(is_wide(type));
  const Ref target = register_of(symbol(operand.name), operand.name, type, fit);
  if (!target.is_wide() || is_wide(type)) return target;
  widenings_.push_back({target, temporary(), is_signed(type)});
  return widenings_.back().from;
}

Ref Statement::input(size_t index, Type type, Fit fit) { return input_from(operand(index), type, fit); }
Ref Statement::output(size_t index, Type type, Fit fit) { return output_to(operand(index), type, fit); }

std::span<const Operand> Statement::elements(size_t index, size_t count) {
  const Operand& given = operand(index);
  if (count == 1 && given.kind != Operand::Kind::vector) return {&given, 1};
  if (given.kind != Operand::Kind::vector || given.elements.size() != count ||
      std::ranges::any_of(given.elements, [](const Operand& element) { return !element.second.empty(); }))
    reject(fmt::format("operand {} must be a vector of {}", index + 1, count));
  return given.elements;
}

Refs Statement::inputs(size_t index, size_t count, Type type, Fit fit) {
  Refs refs;
  for (const Operand& element : elements(index, count)) refs.push_back(input_from(element, type, fit));
  return refs;
}

Refs Statement::outputs(size_t index, size_t count, Type type, Fit fit) {
  Refs refs;
  for (const Operand& element : elements(index, count)) refs.push_back(output_to(element, type, fit));
  return refs;
}

Refs Statement::sources(size_t count, Type type) {
  Refs refs;
  for (size_t index = 1; index <= count; ++index) refs.push_back(input(index, type));
  return refs;
}

Ref Statement::second_output(size_t index) {
  const std::string_view name = operand(index).second;
  second_used_.set(index);
  return output_to({.name = name.empty() ? "_" : name}, Type::pred, Fit::exact);
}

Address Statement::address(size_t index, Space space) {
  const Operand& given = operand(index);
  if (given.kind != Operand::Kind::address || given.negated || is_float(given.constant.type))
    reject(fmt::format("operand {} must be an address", index + 1));
  if (given.name.empty()) return {constant(given.constant.bits, true), 0};
  const Symbol base = symbol(given.name);
  const auto offset = static_cast<int64_t>(given.constant.bits);
  if (base.space == Space::reg) {
    const bool needs_64_bits = space == Space::generic || space == Space::global;
    return {register_of(base, given.name, needs_64_bits ? Type::u64 : Type::u32, Fit::or_wider), offset};
  }
  if (space != Space::generic && space != base.space)
    reject(fmt::format("{} is in another state space", given.name));
  const uint64_t window =
      space == Space::generic ? window_of(base.space, builder_.module().constant_bank) : 0;
  return {constant(window + base.address, true), offset};
}

Ref Statement::extended(Ref value, Type type) {
  return bits_of(type) >= 32 ? value : compute(extend_handler(type), false, {value});
}

Ref Statement::constant(uint64_t bits, bool wide) { return builder_.constant(bits, wide); }
Ref Statement::temporary(bool wide) { return builder_.temporary(wide); }

Instruction& Statement::emit(Handler handler, const Refs& outputs, const Refs& inputs, Flow flow) {
  std::vector<Instruction>& code = builder_.code();
  if (code.size() >= kMostInstructions)
    reject_text(token_.line, fmt::format("more than {} instructions", kMostInstructions));
  Instruction& instruction = code.emplace_back(blank_);
  instruction.run = handler;
  instruction.flow = flow;
  instruction.steps = code.size() == first_instruction_ + 1 ? 1 : 0;
  instruction.output_count = static_cast<uint8_t>(outputs.size());
  instruction.operand_count = static_cast<uint8_t>(outputs.size() + inputs.size());
  std::ranges::copy(inputs, std::ranges::copy(outputs, instruction.operands.begin()).out);
  return instruction;
}

void Statement::finish() {
  if (!modifiers_.empty()) reject(fmt::format("it has no modifier .{} here", modifiers_[0]));
  for (size_t index = 0; index < operands_.size(); ++index) {
    if (!used_[index] || (!operands_[index].second.empty() && !second_used_[index]))
      reject("it has too many operands");
  }
  for (const Widening& widening : widenings_)
    emit(widen_handler(widening.is_signed), {widening.to}, {widening.from});
}

}  // namespace attncheck::emulator::ptx
