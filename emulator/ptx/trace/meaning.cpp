#include "emulator/ptx/trace/meaning.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <span>
#include <string_view>

#include "emulator/ptx/instructions/instructions.h"

namespace attncheck::emulator::ptx::tracing {
namespace {

Family family_of(std::string_view opcode, bool has_float_type) {
  using enum Family;
  static const std::map<std::string_view, Family> families{{"mov", bits},
                                                           {"selp", select},
                                                           {"slct", opaque},
                                                           {"shfl", shuffle},
                                                           {"movmatrix", transpose},
                                                           {"mma", mma},
                                                           {"ld", memory},
                                                           {"ldu", memory},
                                                           {"st", memory},
                                                           {"ldmatrix", memory},
                                                           {"wmma", memory},
                                                           {"atom", memory},
                                                           {"red", memory},
                                                           {"cp", copy},
                                                           {"setp", opaque},
                                                           {"set", opaque},
                                                           {"testp", opaque},
                                                           {"vote", opaque},
                                                           {"match", opaque},
                                                           {"call", opaque},
                                                           {"mbarrier", opaque},
                                                           {"createpolicy", opaque}};
  const auto found = families.find(opcode);
  return found != families.end() ? found->second : has_float_type ? floating : bits;
}

Operation operation_of(std::string_view opcode) {
  using enum Operation;
  static const std::map<std::string_view, Operation> operations{
      {"mov", move}, {"cvt", move}, {"cvta", add},  {"add", add},  {"sub", sub},
      {"mul", mul},  {"mad", mad},  {"fma", mad},   {"div", div},  {"shl", shl},
      {"shr", shr},  {"min", pick}, {"or", bit_or}, {"max", pick}, {"prmt", permute}};
  const auto found = operations.find(opcode);
  return found == operations.end() ? other : found->second;
}

// Of a whole statement, from a form such as "cvt.rn.f16.f32".
Meaning meaning_of_form(std::string_view form) {
  std::vector<std::string_view> words;
  for (const auto word : std::views::split(form, '.')) words.emplace_back(word.begin(), word.end());
  if (words.empty()) return {.family = Family::opaque};
  std::vector<Type> types;
  for (const std::string_view word : words) {
    if (const auto type = type_named(word)) types.push_back(*type);
  }
  const auto has = [&](std::string_view word) { return std::ranges::count(words, word) > 0; };
  Meaning meaning{.opcode = std::string(words[0]),
                  .family = family_of(words[0], std::ranges::any_of(types, is_float) &&
                                                    std::ranges::none_of(types, is_microscaling)),
                  .operation = operation_of(words[0]),
                  .from = types.empty() ? Type::b32 : types.back(),
                  .to = types.empty() ? Type::b32 : types.front(),
                  .is_transposed = has("trans")};
  if (meaning.family == Family::floating && !(is_float(meaning.from) && is_float(meaning.to)))
    meaning.family = Family::opaque;
  const bool is_short = std::min(bits_of(meaning.from), bits_of(meaning.to)) < 32;
  const bool has_mode = meaning.operation == Operation::permute && words.size() > 2;
  if (meaning.family == Family::bits && (is_short || has_mode || has("hi") || has("sat") || has("cc")))
    meaning.operation = Operation::other;
  return meaning;
}

// A statement may become several instructions. This gives the part that one of them plays.
Meaning meaning_of_part(Meaning meaning, std::span<const Instruction> statement, size_t index) {
  const Instruction& instruction = statement[index];
  const int inputs = instruction.operand_count - instruction.output_count;
  const bool is_last = index + 1 == statement.size();
  if (instruction.operand_count == Instruction::kMostOperands) {
    meaning.family = Family::mma;
  } else if (instruction.run == narrow_handler() || instruction.run == widen_handler(true) ||
             instruction.run == widen_handler(false)) {
    if (meaning.family != Family::bits) meaning.operation = Operation::move;
    if (meaning.family != Family::opaque) meaning.family = Family::bits;
  } else if (meaning.family == Family::floating && meaning.opcode == "cvt") {
    const auto type_after = [&](size_t step) {  // some conversions go by way of fp32 and fp64
      const Ref output = statement[step].operands[0];
      return output == statement.back().operands[0] ? meaning.to : output.is_wide() ? Type::f64 : Type::f32;
    };
    const Type to = type_after(index);
    if (index > 0) meaning.from = type_after(index - 1);
    meaning.to = to;
  } else if (meaning.family == Family::bits && meaning.operation == Operation::mad && inputs == 2) {
    meaning.operation = is_last ? Operation::add : Operation::mul;
  } else if (meaning.family == Family::bits && inputs == 1 && statement.size() > 1 &&
             instruction.run != move_handler(instruction.operands[0].is_wide()) &&
             (meaning.opcode != "mov" || index != 0)) {
    meaning.operation = Operation::other;  // the upper part of an unpacking, or an extension of a byte
  }
  if ((meaning.family == Family::select && inputs != 3) ||
      (meaning.family == Family::shuffle && inputs != 4) ||
      (meaning.family == Family::floating && inputs == 0))
    meaning.family = Family::opaque;  // it reads a special register, or negates a predicate
  return meaning;
}

}  // namespace

std::vector<Meaning> meanings_of(const Program& program) {
  std::vector<Meaning> of_forms;
  for (const std::string& form : program.forms) of_forms.push_back(meaning_of_form(form));
  std::vector<Meaning> meanings;
  const std::vector<Instruction>& code = program.code;
  for (auto first = code.begin(); first != code.end();) {
    const auto end =
        std::find_if(first + 1, code.end(), [](const Instruction& next) { return next.steps != 0; });
    const std::span statement(first, end);
    for (size_t i = 0; i < statement.size(); ++i) {
      meanings.push_back(meaning_of_part(of_forms[statement[i].form], statement, i));
      meanings.back().spot = program.spot_of(statement[i].location, statement[i].statement);
    }
    first = end;
  }
  return meanings;
}

}  // namespace attncheck::emulator::ptx::tracing
