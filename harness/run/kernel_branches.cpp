#include "harness/run/kernel_branches.h"

#include <algorithm>
#include <initializer_list>
#include <optional>
#include <unordered_set>

#include "harness/mutate/ptx_statement.h"

namespace attncheck {
namespace {

bool has_any(std::string_view text, std::initializer_list<std::string_view> parts) {
  return std::ranges::any_of(parts, [&](std::string_view part) { return text.find(part) != text.npos; });
}

bool has_literal(const StatementWords& s, size_t index) {
  return s.operand(index).find_first_of("-0123456789") == 0;
}

std::string_view guard_register(const StatementWords& s) {
  return s.guard.substr(s.guard.starts_with('!') ? 1 : 0);
}

// Follows the conditions that are in no source. The code of libdevice and of a division has the line of its
// caller, so it is known only by its constants.
class CompilerConditions {
 public:
  bool has(std::string_view name) const { return registers_.contains(name); }

  void follow(const StatementWords& s) {
    if (makes_one(s)) {
      registers_.insert(s.operand(0));
    } else {
      registers_.erase(s.operand(0));
    }
  }

 private:
  bool makes_one(const StatementWords& s) const {
    if (s.name == "mov.pred")
      return has_literal(s, 1) && !guard_register(s).starts_with('%');  // a mask that is always on
    if (s.name == "and.b64") return s.operand(2) == "-4294967296";  // whether 32 bits will do for a division
    if (s.opcode() == "selp") return has(s.operand(3));
    if (s.name == "mov.b32") return has(s.operand(1));
    if (s.opcode() != "setp") return false;
    // The least normal number, the limits of ex2 and of a divisor, and the two of tanh.
    return has(s.operand(1)) ||
           has_any(s.operand(2), {"0f00800000", "0fC2FC0000", "0f7E800000", "0f3F19999A", "0f41102CB4"});
  }

  std::unordered_set<std::string_view> registers_;
};

std::optional<BranchKind> kind_of(const StatementWords& s, bool is_triton) {
  const std::string_view opcode = s.opcode();
  if (s.guard.empty()) return opcode == "selp" ? std::optional(BranchKind::select) : std::nullopt;
  if (opcode == "bra" || opcode == "ret" || opcode == "exit" || opcode == "call" || opcode == "trap")
    return BranchKind::jump;
  if (is_triton && !has_any(s.name, {".global"})) return std::nullopt;  // it moves data between threads
  if (opcode == "ld" || opcode == "cp") return BranchKind::load;
  return opcode == "st" || opcode == "atom" || opcode == "red" ? BranchKind::store : BranchKind::guard;
}

// The first other line that follows a jump that is not taken.
int32_t line_after(const KernelListing& listing, int32_t jump) {
  const int32_t own = listing.statements[jump].place;
  const auto next = std::find_if(listing.statements.begin() + jump, listing.statements.end(),
                                 [&](const KernelListing::Statement& s) { return s.place != own; });
  return next == listing.statements.end() ? 0 : listing.places[next->place].line;
}

}  // namespace

// nvcc finds its headers through its own folder, as in /opt/cuda/bin/../include.
bool is_own_source(std::string_view path) {
  return !path.empty() && path != KernelListing::kNoSource && path != "?" &&
         !has_any(path, {"/bin/../", "/usr/local/cuda", "/nvidia/cu1", "/cccl/", "/usr/include/",
                         "/include/c++/", "/triton/language/", "/triton/experimental/"});
}

std::vector<StatementBranch> branches_of(const KernelListing& listing) {
  std::vector<StatementBranch> branches;
  CompilerConditions compilers;
  StatementWords s;
  for (int32_t index = 0; index < std::ssize(listing.statements); ++index) {
    const KernelListing::Statement& statement = listing.statements[index];
    const std::string& file = listing.file_of(statement.place);
    s.read(listing.text_of(index));
    const std::optional<BranchKind> kind = kind_of(s, file.ends_with(".py"));
    if (kind && !statement.has_no_line && is_own_source(file) &&
        !compilers.has(kind == BranchKind::select ? s.operand(3) : guard_register(s))) {
      Branch branch{listing.places[statement.place].line, statement.column, *kind};
      if (kind == BranchKind::jump) branch.form = line_after(listing, index);
      if (kind == BranchKind::select) branch.form = (has_literal(s, 1) ? 1 : 0) + (has_literal(s, 2) ? 2 : 0);
      if (branch.line > 0) branches.push_back({index, branch});
    }
    compilers.follow(s);
  }
  return branches;
}

Directions directions_of(BranchKind kind, uint8_t reached) {
  const bool is_select = kind == BranchKind::select;
  const bool was_true = (reached & (is_select ? KernelCoverage::kChoseFirst : KernelCoverage::kRan)) != 0;
  const bool was_false =
      (reached & (is_select ? KernelCoverage::kChoseSecond : KernelCoverage::kSkipped)) != 0;
  return (was_true ? kWhenTrue : 0) | (was_false ? kWhenFalse : 0);
}

}  // namespace attncheck
