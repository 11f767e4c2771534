#include "harness/mutate/ptx_statement.h"

#include <algorithm>
#include <cctype>

namespace attncheck {
namespace {

std::string_view take_word(std::string_view& text) {
  const std::string_view word = text.substr(0, text.find(' '));
  text.remove_prefix(std::min(text.size(), word.size() + 1));
  return word;
}

bool writes_first_operand(const PtxStatement& statement) {
  return !statement.operands.empty() && !statement.operands[0].starts_with('[') &&
         (!statement.is_one_of({"bra", "brx", "bar", "barrier", "call"}) || statement.has("red"));
}

}  // namespace

void StatementWords::read(std::string_view text) {
  text = text.substr(0, text.find(';'));
  guard = text.starts_with('@') ? take_word(text).substr(1) : "";
  name = take_word(text);
  operands.clear();
  while (!text.empty()) {
    size_t end = 0;
    for (int depth = 0; end < text.size() && (depth > 0 || text[end] != ','); ++end) {
      if (text[end] == '{' || text[end] == '[' || text[end] == '(') ++depth;
      if (text[end] == '}' || text[end] == ']' || text[end] == ')') --depth;
    }
    operands.push_back(text.substr(0, end));
    text.remove_prefix(std::min(text.find_first_not_of(", ", end), text.size()));
  }
}

PtxStatement PtxStatement::parse(std::string_view text) {
  StatementWords words;
  words.read(text);
  PtxStatement statement{std::string(words.guard), std::string(words.opcode())};
  for (const char letter : words.name.substr(statement.opcode.size())) {
    if (letter == '.') {
      statement.modifiers.emplace_back();
    } else {
      statement.modifiers.back() += letter;
    }
  }
  for (const std::string_view operand : words.operands)
    std::erase(statement.operands.emplace_back(operand), ' ');
  return statement;
}

bool PtxStatement::is_one_of(std::initializer_list<std::string_view> opcodes) const {
  return std::ranges::count(opcodes, opcode) > 0;
}

std::string PtxStatement::name() const {
  return opcode + (modifiers.empty() ? "" : ".") + join(modifiers, ".");
}

std::string PtxStatement::text() const {
  return (guard.empty() ? "" : "@" + guard + " ") + name() + (operands.empty() ? "" : " ") + join(operands);
}

Names PtxStatement::written_registers() const {
  return writes_first_operand(*this) ? names_in(operands[0]) : Names();
}

Names PtxStatement::read_registers() const {
  return names_in(guard + "," +
                  join({operands.begin() + (writes_first_operand(*this) ? 1 : 0), operands.end()}));
}

Names names_in(std::string_view operand) {
  Names words(1);
  for (const char letter : operand) {
    if (std::isalnum(static_cast<unsigned char>(letter)) != 0 ||
        std::string_view("%_$.").find(letter) != std::string_view::npos) {
      words.back() += letter;
    } else {
      words.emplace_back();
    }
  }
  std::erase_if(words,
                [](const std::string& word) { return word.empty() || (word[0] >= '0' && word[0] <= '9'); });
  return words;
}

}  // namespace attncheck
