#include "harness/locate/slice.h"

#include <deque>
#include <map>

#include "harness/mutate/ptx_statement.h"

namespace attncheck {

std::vector<int32_t> address_slice(const KernelCoverage& kernel, int32_t access) {
  const auto parsed = [&](int32_t statement) {
    return PtxStatement::parse(kernel.listing->text_of(statement));
  };
  std::map<std::string, std::vector<int32_t>> writers;  // of the registers that are yet to be followed
  for (int32_t statement = 0; statement < std::ssize(kernel.reached); ++statement) {
    if (kernel.reached[statement] == 0) continue;
    for (const std::string& name : parsed(statement).written_registers()) writers[name].push_back(statement);
  }

  PtxStatement start = parsed(access);
  if (start.is_one_of({"st", "red", "atom"})) start.operands.pop_back();  // the value
  const Names first = start.read_registers();
  std::deque<std::string> wanted(first.begin(), first.end());
  std::vector<int32_t> slice;
  for (; !wanted.empty(); wanted.pop_front()) {
    const auto entry = writers.extract(wanted.front());
    if (entry.empty()) continue;
    for (const int32_t statement : entry.mapped()) {
      slice.push_back(statement);
      for (std::string& name : parsed(statement).read_registers()) wanted.push_back(std::move(name));
    }
  }
  return slice;
}

}  // namespace attncheck
