#include "harness/locate/code_patterns.h"

#include <algorithm>
#include <deque>
#include <map>

#include "harness/mutate/ptx_statement.h"

namespace attncheck {
namespace {

// With their places in the listing. An edit may have put several in one place.
std::vector<std::pair<int32_t, PtxStatement>> statements_run(const KernelCoverage& kernel) {
  std::vector<std::pair<int32_t, PtxStatement>> all;
  for (int32_t statement = 0; statement < std::ssize(kernel.reached); ++statement) {
    if (kernel.reached[statement] == 0) continue;
    for (std::string_view text = kernel.listing->text_of(statement); !text.empty();) {
      all.emplace_back(statement, PtxStatement::parse(text));
      text.remove_prefix(std::min(text.size() - 2, text.find("; ")) + 2);
    }
  }
  return all;
}

Names address_registers(PtxStatement access) {
  if (access.is_one_of({"st", "red", "atom"})) access.operands.pop_back();  // the value
  return access.read_registers();
}

}  // namespace

std::vector<int32_t> address_slice(const KernelCoverage& kernel, const CodeSpot& access) {
  const auto statements = statements_run(kernel);
  std::deque<std::string> wanted;
  std::map<std::string, std::vector<size_t>> writers;  // of the registers that are yet to be followed
  for (size_t i = 0; i < statements.size(); ++i) {
    const auto& [at, statement] = statements[i];
    for (const std::string& name : statement.written_registers()) writers[name].push_back(i);
    const bool is_access = access.statement >= 0
                               ? at == access.statement
                               : kernel.listing->statements[at].place == access.place &&
                                     statement.is_one_of({"ld", "st", "ldmatrix", "cp", "atom", "red"});
    if (is_access) std::ranges::move(address_registers(statement), std::back_inserter(wanted));
  }
  std::vector<int32_t> slice;
  for (; !wanted.empty(); wanted.pop_front()) {
    const auto entry = writers.extract(wanted.front());
    if (entry.empty()) continue;
    for (const size_t i : entry.mapped()) {
      slice.push_back(statements[i].first);
      std::ranges::move(statements[i].second.read_registers(), std::back_inserter(wanted));
    }
  }
  return slice;
}

std::vector<int32_t> short_roundings(const KernelCoverage& kernel) {
  std::vector<int32_t> cuts;
  std::vector<int32_t> others;
  for (const auto& [at, statement] : statements_run(kernel)) {
    const bool is_from_fp32 = statement.opcode == "cvt" && statement.modifiers.back() == "f32" &&
                              std::ranges::count(statement.modifiers, "f32") == 1;
    const bool is_masked = statement.opcode == "and" && statement.has("b32") &&
                           contains({"0xffff0000", "0xFFFF0000", "-65536"}, statement.operands.back());
    if (is_masked || (is_from_fp32 && statement.has("rz"))) cuts.push_back(at);
    if (is_from_fp32 && statement.has("rn") && !statement.has("f64")) others.push_back(at);
  }
  cuts.insert(cuts.end(), others.begin(), others.end());
  return cuts;
}

}  // namespace attncheck
