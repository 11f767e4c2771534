#include "emulator/ptx/decode/decoder.h"

#include <fmt/core.h>

#include <algorithm>
#include <climits>

#include "emulator/ptx/decode/builder.h"
#include "emulator/ptx/decode/statement.h"
#include "emulator/ptx/instructions/instructions.h"

namespace attncheck::emulator::ptx {
namespace {

// Not a name that PTX allows.
constexpr std::string_view kEndLabel = "<end>";

class FunctionDecoder {
 public:
  FunctionDecoder(ProgramBuilder& builder, const Function& function, const FunctionDecoder* caller,
                  Location call)
      : builder_(builder),
        function_(function),
        caller_(caller),
        call_(call),
        scopes_(builder),
        lexer_(function.body, function.line) {
    builder.count_text(function);
    scopes_.open(function.line);
  }

  void bind(const Declaration& parameter, const Symbol& argument) { scopes_.add(parameter.name, argument); }

  void decode() {
    do decode_next();
    while (scopes_.depth() > 1);
    scopes_.add_label(kEndLabel, function_.line);
    scopes_.close();
  }

 private:
  using SourcePoint = std::array<int64_t, 3>;  // file, line, column

  void decode_next() {
    const Token token = lexer_.peek();
    if (lexer_.take("{")) {
      scopes_.open(token.line);
    } else if (lexer_.take("}")) {
      scopes_.close();
    } else if (token.kind == TokenKind::directive) {
      decode_directive();
    } else if (!lexer_.take(";") && !decode_label()) {
      decode_or_replace_statement();
    }
  }

  void decode_directive() {
    const Token token = lexer_.peek();
    if (lexer_.take(".loc")) {
      decode_location();
    } else if (const auto storage = parse_storage(lexer_)) {
      do {
        const Declaration declaration = parse_declaration(lexer_, *storage);
        scopes_.add(declaration.name, builder_.declare(declaration, token.line));
      } while (lexer_.take(","));
      lexer_.expect(";");
    } else if (lexer_.take(".pragma")) {
      lexer_.skip_past(";");
    } else {
      reject_unsupported(token.line, fmt::format("the emulator has no directive {}", token.text));
    }
  }

  SourcePoint parse_point() {
    SourcePoint point{};
    for (int64_t& number : point) number = parse_count(lexer_, INT_MAX);
    return point;
  }

  Location location_of(const SourcePoint& point, Location caller) {
    const auto file = builder_.module().files.find(point[0]);
    return builder_.location(file == builder_.module().files.end() ? "?" : file->second,
                             static_cast<int>(point[1]), caller);
  }

  // "inlined_at" names the call by its place. The latest .loc of that place has the rest of the chain.
  void decode_location() {
    const SourcePoint point = parse_point();
    Location caller = call_;
    if (lexer_.take(",")) {
      lexer_.skip_past("inlined_at");
      const SourcePoint call = parse_point();
      const auto known = latest_.find(call);
      caller = known == latest_.end() ? location_of(call, call_) : known->second;
    }
    const Location location = latest_[point] = location_of(point, caller);
    has_no_line_ = point[1] == 0;  // which marks code that has no one line
    if (has_no_line_) return;
    location_ = location;
    column_ = static_cast<int>(point[2]);
  }

  bool decode_label() {
    if (!lexer_.sees(TokenKind::name)) return false;
    Lexer after = lexer_;
    const Token label = after.next();
    if (!after.take(":")) return false;
    lexer_ = after;
    if (lexer_.take(".branchtargets")) {
      branch_tables_[label.text] = parse_operands(lexer_, false);
    } else {
      scopes_.add_label(label.text, label.line);
    }
    return true;
  }

  void decode_or_replace_statement() {
    const Token first = lexer_.peek();
    if (first.kind == TokenKind::end) lexer_.reject_token("an instruction");
    const Location location =
        location_ != 0 ? location_ : builder_.location(Program::kNoSource, first.line, call_);
    const std::string_view rest(std::to_address(first.text.begin()), std::to_address(function_.body.end()));
    const std::string* replacement =
        builder_.start_statement(rest.substr(0, rest.find(';')), location, column_, has_no_line_);
    if (replacement == nullptr) return decode_statement(lexer_, location);
    lexer_.skip_past(";");
    for (Lexer lexer(*replacement, first.line); !lexer.sees(TokenKind::end);) {
      if (!lexer.take(";")) decode_statement(lexer, location);
    }
  }

  void decode_statement(Lexer& lexer, Location location) {
    Operand guard;
    if (lexer.take("@")) {
      guard.negated = lexer.take("!");
      guard.name = lexer.expect_name();
    }
    Statement statement(builder_, scopes_, lexer, guard, location);
    const std::string_view opcode = statement.opcode();
    if (opcode == "bra" || opcode == "brx" || opcode == "ret" || opcode == "call") statement.take("uni");
    if (opcode == "bra") {
      branch(statement, statement.operand(0).name);
    } else if (opcode == "brx") {
      decode_indexed_branch(statement, guard);
    } else if (opcode == "ret" && caller_ != nullptr) {
      branch(statement, kEndLabel);
    } else if (opcode == "ret" || opcode == "exit") {
      statement.emit(nullptr, {}, {}, Flow::exit);
    } else if (opcode == "call") {
      decode_call(statement, location);
    } else {
      decode_instruction(statement);
    }
    statement.finish();
  }

  Instruction& branch(Statement& statement, std::string_view label) {
    scopes_.branch_to(label, builder_.code().size());
    return statement.emit(nullptr, {}, {}, Flow::branch);
  }

  // It becomes a test for each target.
  void decode_indexed_branch(Statement& statement, const Operand& guard) {
    statement.need("idx");
    const Ref index = statement.input(0, Type::u32);
    const auto table = branch_tables_.find(statement.operand(1).name);
    if (table == branch_tables_.end() || !guard.name.empty())
      statement.reject("it needs a list of targets, and no guard");
    for (size_t i = 0; i < table->second.size(); ++i) {
      const Ref is_chosen = compute_equal(statement, index, statement.constant(i));
      Instruction& jump = branch(statement, table->second[i].name);
      jump.guard = Guard::if_true;
      jump.predicate = is_chosen;
    }
    emit_trap(statement);
  }

  std::vector<Symbol> arguments_of(Statement& statement, size_t index) const {
    std::vector<Symbol> symbols;
    for (const Operand& argument : statement.operand(index).elements) {
      const std::optional<Symbol> symbol = scopes_.find(argument.name);
      if (!symbol || symbol->space != Space::param)
        statement.reject("its arguments must be .param variables");
      symbols.push_back(*symbol);
    }
    return symbols;
  }

  void decode_call(Statement& statement, Location location) {
    const bool has_results = statement.operand(0).kind == Operand::Kind::list;
    const size_t at = has_results ? 1 : 0;
    const std::string_view name = statement.operand(at).name;
    const auto found = builder_.module().functions.find(name);
    if (found == builder_.module().functions.end()) statement.reject("it has no calls through pointers");
    const auto results = has_results ? arguments_of(statement, 0) : std::vector<Symbol>();
    const auto arguments =
        statement.operand_count() > at + 1 ? arguments_of(statement, at + 1) : std::vector<Symbol>();
    const Function& function = found->second;
    if (function.body.empty()) {
      Refs addresses;
      for (const auto& list : {results, arguments}) {
        for (const Symbol& symbol : list) addresses.push_back(statement.constant(symbol.address));
      }
      decode_system_call(statement, name, addresses);
      return;
    }
    if (results.size() != function.results.size() || arguments.size() != function.parameters.size())
      statement.reject(fmt::format("{} takes other arguments", name));
    int depth = 0;
    for (const FunctionDecoder* active = this; active != nullptr; active = active->caller_) {
      if (&active->function_ == &function || ++depth == kMostNesting) statement.reject("it has no recursion");
    }

    // The lanes whose guard is false jump over the function.
    const size_t jump = builder_.code().size();
    Instruction& skip = statement.emit(nullptr, {}, {}, Flow::branch);
    const bool is_guarded = skip.guard != Guard::none;
    if (is_guarded) skip.guard = skip.guard == Guard::if_true ? Guard::if_false : Guard::if_true;
    FunctionDecoder callee(builder_, function, this, location);
    for (size_t i = 0; i < results.size(); ++i) callee.bind(function.results[i], results[i]);
    for (size_t i = 0; i < arguments.size(); ++i) callee.bind(function.parameters[i], arguments[i]);
    callee.decode();
    builder_.code()[jump].with(
        BranchTarget{static_cast<uint32_t>(is_guarded ? builder_.code().size() : jump + 1)});
  }

  ProgramBuilder& builder_;
  const Function& function_;
  const FunctionDecoder* caller_;
  Location call_;
  Scopes scopes_;
  Lexer lexer_;
  Location location_ = 0;
  int column_ = 0;
  bool has_no_line_ = false;
  std::map<SourcePoint, Location> latest_;
  std::map<std::string_view, std::vector<Operand>> branch_tables_;
};

Program decode_kernel(const Module::Contents& module, const Kernel& kernel, const Edits& edits) {
  const Function& function = module.functions.at(kernel.name);
  ProgramBuilder builder(module, module.layouts.at(&kernel - module.kernels.data()), edits);
  FunctionDecoder decoder(builder, function, nullptr, 0);
  for (size_t i = 0; i < kernel.parameters.size(); ++i) {
    const Declaration& parameter = function.parameters[i];
    decoder.bind(parameter,
                 {Space::param, parameter.type, static_cast<uint64_t>(kernel.parameters[i].offset)});
  }
  try {
    decoder.decode();
  } catch (const CannotRun& error) {
    throw CannotRun(error.reason, fmt::format("kernel {}{}, {}", short_name(kernel.name),
                                              builder.source_place(), error.what()));
  }
  builder.code().push_back({.flow = Flow::exit, .steps = 1, .ptx_line = function.line});
  return builder.finish(kernel.name);
}

}  // namespace

const Program& program_of(const Module& module, const Kernel& kernel) {
  Module::Contents& contents = module.contents();
  const std::lock_guard lock(contents.decoding);
  if (!contents.outline && contents.kernels.size() > 1) contents.outline = outline_of(contents);
  std::shared_ptr<const Program>& program = contents.programs[&kernel];
  if (program == nullptr) program = std::make_shared<const Program>(decode_kernel(contents, kernel, {}));
  return *program;
}

std::shared_ptr<const Program> edited_program(const Module& module, const Kernel& kernel,
                                              std::span<const CodeEdit> edits) {
  const std::shared_ptr<const KernelListing> listing = program_of(module, kernel).listing;
  Edits own;
  for (const CodeEdit& edit : edits) {
    if (edit.kernel == listing->id) own[edit.statement] = edit.text + ";";
  }
  Module::Contents& contents = module.contents();
  const std::lock_guard lock(contents.decoding);
  if (own.empty()) return contents.programs.at(&kernel);
  auto& [last_edits, program] = contents.edited_programs[&kernel];
  if (own != last_edits) {
    Program edited = decode_kernel(contents, kernel, own);
    edited.listing = listing;
    program = std::make_shared<const Program>(std::move(edited));
    last_edits = std::move(own);
  }
  return program;
}

}  // namespace attncheck::emulator::ptx
